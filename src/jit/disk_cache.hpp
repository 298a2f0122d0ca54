#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace expertile::jit {

/// Compiled kernels, one file each. There are no locks: an entry appears whole by a rename, and
/// carries a checksum. A folder that cannot be used only means that kernels are compiled again.
class DiskCache {
 public:
  /// In $EXPERTILE_CACHE_DIR, else $XDG_CACHE_HOME/expertile, else $HOME/.cache/expertile.
  static DiskCache from_environment();

  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;  ///< Empty if there is none.
};

}  // namespace expertile::jit
