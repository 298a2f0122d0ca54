// If EXPERTILE_KERNEL_LOG names a file, it gets a line "loaded <kernel>" for each kernel, and
// "launched <kernel>" when that first runs. This shows which configurations a workload reaches.
#pragma once

#include "jit/compiler.hpp"

namespace expertile::jit {

void log_load(const void* function, const KernelSource& source);
void log_launch(const void* function);

}  // namespace expertile::jit
