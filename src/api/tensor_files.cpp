// Tensors by their names, in one safetensors file or in a checkpoint's shards.
#include <cstring>
#include <set>
#include <utility>

#include "expertile/checkpoint.hpp"
#include "io/dialects.hpp"
#include "io/safetensors.hpp"
#include "io/shards.hpp"

namespace expertile {
namespace {

/// A file's tensors may lie at any address.
Tensor aligned_copy(const Tensor& mapped) {
  Tensor copy = Tensor::empty(mapped.dtype(), mapped.shape());
  std::memcpy(copy.data(), mapped.data(), mapped.bytes());
  return copy;
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : shards_(std::make_shared<io::Shards>(folder)) {}

std::vector<std::string> Checkpoint::names() const {
  std::set<std::string> names;
  for (const std::string& name : shards_->names()) {
    const std::string module = module_of(name);
    const bool merges = !name.ends_with(".bias") && io::quantized_matrix_shape(*shards_, module);
    names.insert(merges ? module + ".weight" : name);
  }
  return {names.begin(), names.end()};
}

Tensor Checkpoint::read(const std::string& name) const {
  const std::string module = module_of(name);
  const auto shape =
      name.ends_with(".weight") ? io::quantized_matrix_shape(*shards_, module) : std::nullopt;
  if (!shape) return aligned_copy(shards_->at(name).view());
  const Weight weight = io::read_module(*shards_, module, *shape).front().weight;
  for (const std::string& other : shards_->unread(module)) {
    if (other.ends_with(".bias") || io::is_activation_scale(other)) continue;
    shards_->at(other).refuse("is not implemented: it is no part of a quantised weight");
  }
  return std::get<QuantizedTensor>(weight).dequantize();
}

std::vector<std::string> tensor_names(const std::filesystem::path& file) {
  return io::SafetensorsFile(file).names();
}

Tensor read_tensor(const std::filesystem::path& file, std::string_view name) {
  return aligned_copy(io::SafetensorsFile(file).at(name).view());
}

void write_tensors(const std::filesystem::path& file, const std::map<std::string, Tensor>& tensors,
                   Stream stream) {
  std::vector<io::RawTensor> on_host;
  for (const auto& [name, tensor] : tensors)
    on_host.emplace_back(name, tensor.to(Device::cpu(), stream));
  io::write_safetensors(file, std::move(on_host));
}

}  // namespace expertile
