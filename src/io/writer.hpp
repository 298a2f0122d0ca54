// Writing a checkpoint, a shard at a time, so that its folder appears whole or not at all.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/safetensors.hpp"

namespace expertile::io {

/// It works in the hidden folder `.NAME.partial` beside its target, and holds a lock on that. One
/// that a killed process has left has no config.json, and the next writer empties it.
class CheckpointWriter {
 public:
  /// Throws if `folder` exists, or another process is writing it.
  CheckpointWriter(const std::filesystem::path& folder, std::uint64_t shard_bytes);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  /// The tensors of one module, which stay in one shard.
  void add(std::vector<RawTensor> tensors);
  /// Of any type. Its file's pages are given back once it is written.
  void add(const StoredTensor& tensor);
  void copy_file(const std::filesystem::path& file);
  void finish(std::string_view config_json);

 private:
  void write_shard();
  void write_text(const std::string& name, std::string_view text) const;

  std::filesystem::path folder_;
  std::filesystem::path partial_;
  int lock_ = -1;
  bool finished_ = false;
  std::uint64_t shard_bytes_;

  std::vector<RawTensor> pending_;
  std::vector<std::shared_ptr<const MappedFile>> pending_files_;
  std::uint64_t pending_bytes_ = 0;
  std::vector<std::vector<std::string>> names_by_shard_;
  std::uint64_t total_bytes_ = 0;
};

}  // namespace expertile::io
