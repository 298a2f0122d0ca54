// Finding a tensor among the safetensors files of a checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "io/safetensors.hpp"

namespace expertile::io {

/// With an index, a shard is opened only when one of its tensors is wanted, so the shards of other
/// layers need not have been downloaded.
class Shards {
 public:
  /// Takes model.safetensors, or else the files of the index, or else every safetensors file.
  explicit Shards(std::filesystem::path folder);

  /// Sorted.
  std::vector<std::string> names() const;
  bool contains(std::string_view name) const { return shard_of_.contains(name); }
  /// Whether `module` is the name of a tensor, or starts one and is followed by a dot.
  bool has_module(const std::string& module) const;

  const StoredTensor& at(std::string_view name);
  /// The same, but it does not count as asked for.
  const StoredTensor& peek(std::string_view name);
  /// The names within `module` that `at` has not been asked for.
  std::vector<std::string> unread(const std::string& module) const;

 private:
  void add_index(const std::filesystem::path& index);
  void add_file(const std::string& shard);
  void add_every_file();
  const SafetensorsFile& open(const std::string& shard);

  std::filesystem::path folder_;
  std::filesystem::path listing_;  ///< What a missing tensor is missing from.
  std::string gap_;  ///< Says that shards are missing, if there is no index to name them.
  std::map<std::string, std::string, std::less<>> shard_of_;
  std::map<std::string, SafetensorsFile> opened_;
  std::set<std::string, std::less<>> read_;
};

}  // namespace expertile::io
