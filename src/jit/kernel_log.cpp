#include "jit/kernel_log.hpp"

#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

namespace expertile::jit {
namespace {

struct Log {
  std::ofstream file;
  std::mutex mutex{};
  std::map<const void*, std::string> not_yet_launched{};
};

/// Null unless asked for. It is never destroyed, since other threads may still launch at exit.
Log* open_log() {
  static const char* const path = std::getenv("EXPERTILE_KERNEL_LOG");
  static Log* const log = path != nullptr ? new Log{std::ofstream(path, std::ios::app)} : nullptr;
  return log;
}

}  // namespace

void log_load(const void* function, const KernelSource& source) {
  Log* const log = open_log();
  if (log == nullptr) return;
  const std::scoped_lock lock(log->mutex);
  const std::string& name = log->not_yet_launched[function] = source.symbol() + ' ' + source.type;
  log->file << "loaded " << name << '\n' << std::flush;
}

void log_launch(const void* function) {
  Log* const log = open_log();
  if (log == nullptr) return;
  const std::scoped_lock lock(log->mutex);
  if (const auto first = log->not_yet_launched.extract(function)) {
    log->file << "launched " << first.mapped() << '\n' << std::flush;
  }
}

}  // namespace expertile::jit
