#pragma once

#include <functional>

#include "expertile/export.hpp"

namespace expertile {

/// Calls `work`, holds back the kernels that its calls of this library launch, and then sends them
/// to the GPU as one CUDA graph, which takes the host about as long as one launch. `work` must
/// queue nothing of its own, and free nothing that those calls use. If it throws, they may not run.
///
/// Unlike a plain call this allocates: a thread keeps a graph for each stream and sequence of
/// kernels that it has lately used. On a stream that is being captured, they are launched singly.
EXPERTILE_API void merge_launches(const std::function<void()>& work);

}  // namespace expertile
