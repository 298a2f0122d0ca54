// Handing launches to the driver: singly, or held back and merged into a graph.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "jit/kernel.hpp"

namespace expertile::jit {

/// Launches at once, unless this thread is within `merge_launches`.
void submit(const Gpu& gpu, void* function, const Launch& launch, std::span<const std::byte> params,
            Stream stream);

/// As the public function of that name.
void merge_launches(const std::function<void()>& work);

/// Sends what this thread has held back, so that other work cannot overtake it.
void send_held_launches();

}  // namespace expertile::jit
