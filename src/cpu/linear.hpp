#pragma once

#include <memory>

#include "ops/linear.hpp"

namespace expertile::cpu {

std::unique_ptr<ops::Linear> build_linear(const ops::LinearSpec& spec, const ops::Matrix& matrix);

}  // namespace expertile::cpu
