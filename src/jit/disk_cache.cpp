#include "jit/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

#include "jit/digest.hpp"

namespace expertile::jit {
namespace {

namespace fs = std::filesystem;

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

fs::path environment_path(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// An entry is code that we run, so it counts only if no other user, but root, could write it.
bool is_trusted(const struct stat& status) {
  return S_ISREG(status.st_mode) && (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// It covers the key, so that an entry under another's name is refused too.
std::string checksum(std::string_view key, std::string_view value) {
  return digest(digest(key) + digest(value));
}

}  // namespace

DiskCache DiskCache::from_environment() {
  if (fs::path own = environment_path("EXPERTILE_CACHE_DIR"); !own.empty()) return DiskCache(own);
  if (const fs::path caches = environment_path("XDG_CACHE_HOME"); !caches.empty()) {
    return DiskCache(caches / "expertile");
  }
  const fs::path home = environment_path("HOME");
  return DiskCache(home.empty() ? home : home / ".cache/expertile");
}

fs::path DiskCache::path_of(std::string_view key) const { return folder_ / digest(key); }

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return {};
  // Whatever else has taken an entry's name, a pipe or a link to a huge file, must not hold us up.
  const File file(
      fdopen(open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW), "rb"));
  struct stat status{};
  if (!file || fstat(fileno(file.get()), &status) != 0 || !is_trusted(status)) return {};

  std::string entry(status.st_size, '\0');
  entry.resize(std::fread(entry.data(), 1, entry.size(), file.get()));
  if (entry.size() < kDigestLength) return {};
  std::string value = entry.substr(kDigestLength);
  if (!entry.starts_with(checksum(key, value))) return {};
  return value;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code error;
  if (fs::create_directories(folder_, error)) fs::permissions(folder_, fs::perms::owner_all, error);

  std::string temporary = path_of(key).string() + ".XXXXXX";
  const File file(fdopen(mkostemp(temporary.data(), O_CLOEXEC), "wb"));
  if (!file) return;
  const std::string entry = checksum(key, value).append(value);
  const bool written = std::fwrite(entry.data(), 1, entry.size(), file.get()) == entry.size() &&
                       std::fflush(file.get()) == 0;
  if (written) fs::rename(temporary, path_of(key), error);
  if (!written || error) fs::remove(temporary, error);
}

}  // namespace expertile::jit
