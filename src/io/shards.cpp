#include "io/shards.hpp"

#include <algorithm>
#include <charconv>
#include <system_error>
#include <utility>

#include "io/json.hpp"

namespace expertile::io {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// Judged by the name alone: the files of a Hugging Face cache are links that leave their folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return path.is_relative() && path.has_filename() && name.find('\0') == std::string::npos &&
         std::count(path.begin(), path.end(), "..") == 0;
}

/// For a message: whether files named like model-00001-of-00004.safetensors are too few.
std::string gap_among(const std::set<std::string>& files) {
  constexpr std::string_view kOf = "-of-";
  const std::string& last = *files.rbegin();
  const std::size_t place = last.rfind(kOf);
  if (place == std::string::npos) return "";
  std::size_t total = 0;
  std::from_chars(&last[place + kOf.size()], last.data() + last.size(), total);
  if (total <= files.size()) return "";
  return fmt::format(", and so are {} of the {} shards", total - files.size(), total);
}

}  // namespace

Shards::Shards(fs::path folder) : folder_(std::move(folder)), listing_(folder_) {
  // As in transformers, whose saving of one file leaves an earlier index behind.
  if (is_present(folder_ / kSingleFile)) {
    listing_ /= kSingleFile;
    add_file(kSingleFile);
  } else if (is_present(folder_ / kIndexFile)) {
    listing_ /= kIndexFile;
    add_index(listing_);
  } else {
    add_every_file();
  }
}

void Shards::add_index(const fs::path& index) {
  for (const auto& [name, shard] : Json::read(index)["weight_map"].members()) {
    if (!stays_inside(shard.string())) shard.refuse("a file inside the checkpoint's folder");
    shard_of_.emplace_hint(shard_of_.end(), name, shard.string());
  }
}

void Shards::add_file(const std::string& shard) {
  for (const std::string& name : open(shard).names()) {
    const auto [entry, added] = shard_of_.emplace(name, shard);
    if (!added) {
      open(shard).at(name).refuse(
          fmt::format("is in {} too, and there is no {} to choose", entry->second, kIndexFile));
    }
  }
}

void Shards::add_every_file() {
  std::set<std::string> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, error)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(".safetensors") && !name.starts_with('.')) files.insert(name);
  }
  if (error) fail_in(folder_, "cannot be listed: {}", error.message());
  if (files.empty()) {
    fail_in(folder_, "there is no {} or other safetensors file; .bin, .pt and .gguf are not read",
            kSingleFile);
  }
  for (const std::string& name : files) add_file(name);
  gap_ = gap_among(files);
  if (files.size() == 1) listing_ /= *files.begin();
}

const SafetensorsFile& Shards::open(const std::string& shard) {
  return opened_.try_emplace(shard, folder_ / shard).first->second;
}

std::vector<std::string> Shards::names() const {
  std::vector<std::string> all;
  all.reserve(shard_of_.size());
  for (const auto& [name, shard] : shard_of_) all.push_back(name);
  return all;
}

bool Shards::has_module(const std::string& module) const {
  const auto next = shard_of_.lower_bound(module + '.');
  return contains(module) || (next != shard_of_.end() && next->first.starts_with(module + '.'));
}

const StoredTensor& Shards::at(std::string_view name) {
  read_.emplace(name);
  return peek(name);
}

const StoredTensor& Shards::peek(std::string_view name) {
  const auto found = shard_of_.find(name);
  if (found == shard_of_.end()) fail_in(listing_, "tensor {} is missing{}", name, gap_);
  const std::string& shard = found->second;
  if (!opened_.contains(shard) && !is_present(folder_ / shard)) {
    fail_in(folder_ / shard, "the shard is missing; {} puts tensor {} in it", kIndexFile, name);
  }
  return open(shard).at(name);
}

std::vector<std::string> Shards::unread(const std::string& module) const {
  const std::string prefix = module + '.';
  std::vector<std::string> names;
  for (auto entry = shard_of_.lower_bound(prefix);
       entry != shard_of_.end() && entry->first.starts_with(prefix); ++entry) {
    if (!read_.contains(entry->first)) names.push_back(entry->first);
  }
  return names;
}

}  // namespace expertile::io
