// Reading a file by mapping it, and writing one all at once.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "base/check.hpp"

namespace expertile::io {

/// Throws a CheckpointError that starts with the path.
template <class... Args>
[[noreturn]] void fail_in(const std::filesystem::path& path, fmt::format_string<Args...> message,
                          Args&&... args) {
  fail<CheckpointError>("{}: {}", path.string(), fmt::format(message, std::forward<Args>(args)...));
}

/// Whether anything has this name, be it a link to nothing.
bool is_present(const std::filesystem::path& path);

/// A whole file in read-only memory.
class MappedFile {
 public:
  /// Refuses what a failed download leaves: a broken link, an empty file, a Git LFS pointer.
  explicit MappedFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::string_view bytes() const { return {data_.get(), size_}; }
  char* data() const { return data_.get(); }
  /// Takes what has been read out of this process's memory. It can be read again.
  void release_pages() const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<char> data_;
  std::size_t size_ = 0;
};

/// Writes the pieces end to end under a temporary name, then renames that to `path`.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces);

}  // namespace expertile::io
