#include "io/writer.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <system_error>
#include <utility>

#include "io/json.hpp"

namespace expertile::io {
namespace {

namespace fs = std::filesystem;

void check_absent(const fs::path& folder) {
  if (is_present(folder)) fail_in(folder, "it exists, and is never overwritten");
}

/// Until their number is known.
std::string interim_name(std::size_t shard) { return fmt::format("shard-{}", shard); }

}  // namespace

CheckpointWriter::CheckpointWriter(const fs::path& folder, std::uint64_t shard_bytes)
    : folder_(folder.has_filename() ? folder : folder.parent_path()), shard_bytes_(shard_bytes) {
  require(!folder.empty(), "the name of the new folder is empty");
  check_absent(folder_);
  partial_ = folder_.parent_path() / fmt::format(".{}.partial", folder_.filename().string());
  check_absent(partial_ / "config.json");
  std::error_code error;
  fs::create_directory(partial_, error);
  if (error) fail_in(folder_, "cannot be written: {}", error.message());
  lock_ = open(partial_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (lock_ < 0 || flock(lock_, LOCK_EX | LOCK_NB) != 0) {
    const int reason = errno;
    if (lock_ >= 0) close(lock_);
    if (reason == EWOULDBLOCK) fail_in(folder_, "another process is writing it");
    fail_in(partial_, "cannot be locked: {}", std::generic_category().message(reason));
  }
  for (const fs::path& stale : fs::directory_iterator(partial_, error)) fs::remove(stale, error);
}

CheckpointWriter::~CheckpointWriter() {
  std::error_code ignored;
  if (!finished_) fs::remove_all(partial_, ignored);
  close(lock_);
}

void CheckpointWriter::add(std::vector<RawTensor> tensors) {
  std::uint64_t bytes = 0;
  for (const RawTensor& tensor : tensors) bytes += tensor.bytes.bytes();
  if (!pending_.empty() && pending_bytes_ + bytes > shard_bytes_) write_shard();
  std::ranges::move(tensors, std::back_inserter(pending_));
  pending_bytes_ += bytes;
}

void CheckpointWriter::add(const StoredTensor& tensor) {
  add({RawTensor(tensor)});
  if (std::ranges::count(pending_files_, tensor.file) == 0) pending_files_.push_back(tensor.file);
}

void CheckpointWriter::copy_file(const fs::path& file) {
  std::error_code error;
  fs::copy_file(file, partial_ / file.filename(), error);
  if (error) fail_in(file, "cannot be copied: {}", error.message());
}

void CheckpointWriter::finish(std::string_view config_json) {
  write_shard();
  const std::size_t shards = names_by_shard_.size();
  std::vector<std::string> entries;
  for (std::size_t shard = 0; shard < shards; ++shard) {
    const std::string file =
        shards == 1 ? "model.safetensors"
                    : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards);
    fs::rename(partial_ / interim_name(shard), partial_ / file);
    for (const std::string& name : names_by_shard_[shard]) {
      entries.push_back(fmt::format("    {}: \"{}\"", json_string(name), file));
    }
  }
  if (shards > 1) {
    std::ranges::sort(entries);
    write_text(
        "model.safetensors.index.json",
        fmt::format(
            "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{\n{}\n  }}\n}}\n",
            total_bytes_, fmt::join(entries, ",\n")));
  }
  write_text("config.json", config_json);
  check_absent(folder_);
  fs::rename(partial_, folder_);  // It would replace nothing but an empty folder.
  finished_ = true;
}

void CheckpointWriter::write_shard() {
  const fs::path file = partial_ / interim_name(names_by_shard_.size());
  std::vector<std::string>& names = names_by_shard_.emplace_back();
  for (const RawTensor& tensor : pending_) names.push_back(tensor.name);
  write_safetensors(file, std::exchange(pending_, {}));
  for (const auto& mapped : std::exchange(pending_files_, {})) mapped->release_pages();
  total_bytes_ += std::exchange(pending_bytes_, 0);
}

void CheckpointWriter::write_text(const std::string& name, std::string_view text) const {
  write_atomically(partial_ / name, {&text, 1});
}

}  // namespace expertile::io
