// Routed experts that work in a latent space, dressed as experts of the layer's own width.
#pragma once

#include <array>
#include <memory>

#include "expertile/moe.hpp"
#include "ops/linear.hpp"

namespace expertile::api {

/// The way in, and the way out. Throws unless they fit `experts`. Waits for `stream`.
std::array<ops::LinearSpec, 2> describe_latent(const Latent& latent,
                                               const ops::ExpertsSpec& experts, Stream stream);

/// `experts` between the two projections. A call's shared expert stays outside them.
std::shared_ptr<const ops::ExpertsKernel> within(const Latent& latent,
                                                 std::shared_ptr<const ops::ExpertsKernel> experts,
                                                 Stream stream);

}  // namespace expertile::api
