// Where the weights of a call go: into the sum that ends it, or onto the experts' inputs.
#pragma once

#include <cstdint>

#include "device/layer/params.hpp"
#include "jit/kernel.hpp"
#include "ops/experts.hpp"

namespace expertile::cuda {

jit::KernelSource combine_source(DType dtype, std::int64_t hidden);

device::ExpertIds ids_of(const ops::ExpertsCall& call, int experts);

void combine(const jit::Kernel& kernel, const ops::ExpertsSpec& spec, const ops::ExpertsCall& call,
             const device::ExpertResults& results, Stream stream);

jit::KernelSource weigh_rows_source();

/// Gives each row of `schedule` its slot's weight in `row_scales`, or multiplies by it under fp8.
void weigh_rows(const jit::Kernel& kernel, const ops::ExpertsSpec& spec,
                const ops::ExpertsCall& call, const device::Schedule& schedule,
                const int* slot_rows, float* row_scales, Stream stream);

}  // namespace expertile::cuda
