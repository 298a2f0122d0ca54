#pragma once

#include "cli/options.hpp"

namespace expertile::cli {

/// These two return whether every result that they checked was right.
bool run(const Options& options);
bool bench(const Options& options);

void info(const Options& options);

void quantize(const Options& options);
/// Returns whether it found no fault.
bool inspect(const Options& options);
void precompile(const Options& options);

}  // namespace expertile::cli
