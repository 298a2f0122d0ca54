#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "expertile/checkpoint_tools.hpp"
#include "ops/backend.hpp"

namespace expertile::cuda {

/// Throws a DeviceError that says why, if that GPU cannot be used.
const ops::Backend& backend(int index);
/// One entry for each GPU, or one that says why none can be seen, then one for src/cuda/sm100.
std::vector<BackendStatus> status();

/// Fills the disk cache with the kernels of a layer, for GPUs of `architecture`, such as "sm_90".
Precompiled precompile(std::span<const ops::ExpertsSpec> experts,
                       std::span<const ops::LinearSpec> linears, const ops::RouterSpec& router,
                       std::string_view architecture);

}  // namespace expertile::cuda
