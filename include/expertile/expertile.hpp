#pragma once

#include "expertile/activation.hpp"
#include "expertile/checkpoint.hpp"
#include "expertile/device.hpp"
#include "expertile/error.hpp"
#include "expertile/experts.hpp"
#include "expertile/grouped_gemm.hpp"
#include "expertile/moe.hpp"
#include "expertile/quantize.hpp"
#include "expertile/routing.hpp"
#include "expertile/score.hpp"
#include "expertile/tensor.hpp"
#include "expertile/topk.hpp"
