#include "io/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "base/names.hpp"
#include "io/json.hpp"
#include "numeric/basics.hpp"

namespace expertile::io {
namespace {

static_assert(std::endian::native == std::endian::little, "The format is little-endian.");

constexpr Names<DType, 8> kTypes{"", {"F16", "BF16", "F32", "F64", "I32", "I64", "U8", "F8_E4M3"}};
constexpr std::string_view kMetadataKey = "__metadata__";
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
/// Leaves room to multiply by the size of an element, or to add the size of a header.
constexpr std::int64_t kMaxCount = std::numeric_limits<std::int64_t>::max() / 16;

std::optional<DType> dtype_of(std::string_view type) {
  if (std::ranges::count(kTypes.names, type) == 0) return std::nullopt;
  return kTypes.parse(type);
}

std::string_view header_of(const MappedFile& file) {
  const std::string_view bytes = file.bytes();
  if (bytes.size() <= kLengthBytes) {
    fail_in(file.path(), "the file is truncated: it has only {} bytes", bytes.size());
  }
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length == 0 || length > kMaxHeaderBytes) {
    fail_in(file.path(), "it is not a safetensors file: its header has {} bytes, expected 1 to {}",
            length, kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail_in(file.path(), "the file is truncated: it has {} bytes, but its header alone needs {}",
            bytes.size(), kLengthBytes + length);
  }
  return bytes.substr(kLengthBytes, length);
}

Shape parse_shape(const Json& list) {
  const std::vector<Json> axes = list.elements();
  if (!list || axes.size() > Shape::kMaxRank) {
    list.refuse(fmt::format("a list of at most {} extents", Shape::kMaxRank));
  }
  std::vector<std::int64_t> extents;
  std::int64_t room = kMaxCount;  // An empty axis must not hide strides that overflow.
  for (const Json& axis : axes) {
    extents.push_back(axis.integer(0, room));
    room /= std::max<std::int64_t>(extents.back(), 1);
  }
  return Shape(extents);
}

void check_bytes(const StoredTensor& tensor, std::uint64_t needed) {
  if (tensor.end - tensor.begin == needed) return;
  tensor.refuse(fmt::format("has {} bytes, expected {} for {} {}", tensor.end - tensor.begin,
                            needed, tensor.type, tensor.shape));
}

StoredTensor parse_entry(const std::shared_ptr<const MappedFile>& file, std::string_view name,
                         const Json& entry, std::uint64_t data_start) {
  const std::vector<Json> offsets = entry["data_offsets"].elements();
  if (offsets.size() != 2) entry["data_offsets"].refuse("[begin, end]");
  const std::int64_t begin = offsets[0].integer(0, kMaxCount);
  const std::int64_t end = offsets[1].integer(begin, kMaxCount);
  StoredTensor tensor{.file = file,
                      .name = std::string(name),
                      .type = entry["dtype"].string(),
                      .shape = parse_shape(entry["shape"]),
                      .begin = data_start + begin,
                      .end = data_start + end};
  if (const std::optional<DType> dtype = dtype_of(tensor.type)) {
    check_bytes(tensor, tensor.shape.product() * size_of(*dtype));
  }
  return tensor;
}

/// The tensors must fill the rest of the file, each byte once.
void check_coverage(std::vector<const StoredTensor*> tensors, const MappedFile& file,
                    std::uint64_t data_start) {
  std::ranges::sort(tensors, {}, [](const auto* one) { return std::pair(one->begin, one->end); });
  const std::uint64_t size = file.bytes().size();
  std::uint64_t covered = data_start;
  for (const StoredTensor* tensor : tensors) {
    if (tensor->end > size) {
      tensor->refuse(fmt::format(
          "is truncated: it ends at byte {}, but the file has {}; was its download cut off?",
          tensor->end, size));
    }
    if (tensor->begin != covered) {
      tensor->refuse(fmt::format("starts at byte {}, expected {}, with no gap or overlap",
                                 tensor->begin, covered));
    }
    covered = tensor->end;
  }
  if (covered != size) {
    fail_in(file.path(), "the file has {} bytes, but its tensors end at byte {}", size, covered);
  }
}

}  // namespace

bool StoredTensor::is(DType dtype) const { return type == kTypes[dtype]; }

const StoredTensor& StoredTensor::of(std::initializer_list<DType> dtypes,
                                     std::string_view role) const {
  std::vector<std::string_view> expected;
  for (const DType dtype : dtypes) expected.push_back(kTypes[dtype]);
  return of(expected, role);
}

const StoredTensor& StoredTensor::of(std::span<const std::string_view> types,
                                     std::string_view role) const {
  if (std::ranges::count(types, type) == 0) {
    refuse(fmt::format("is {}, expected {} for {}", type, fmt::join(types, " or "), role));
  }
  return *this;
}

const StoredTensor& StoredTensor::shaped(const Shape& expected) const {
  if (shape != expected) refuse(fmt::format("has shape {}, expected {}", shape, expected));
  return *this;
}

Tensor StoredTensor::view() const {
  const std::optional<DType> dtype = dtype_of(type);
  if (!dtype) refuse(fmt::format("is {}, expected one of {}", type, fmt::join(kTypes.names, ", ")));
  return view_as(*dtype, shape);
}

Tensor StoredTensor::view_as(DType dtype, const Shape& other_shape) const {
  check_bytes(*this, other_shape.product() * size_of(dtype));
  return {file->data() + begin,        dtype,         other_shape,
          other_shape.dense_strides(), Device::cpu(), file};
}

void StoredTensor::refuse(std::string_view problem) const {
  fail_in(file->path(), "tensor {} {}", name, problem);
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : file_(std::make_shared<MappedFile>(path)) {
  const std::string_view header = header_of(*file_);
  const std::uint64_t data_start = kLengthBytes + header.size();
  std::vector<const StoredTensor*> all;
  for (const auto& [name, entry] : Json::parse(header, path).members()) {
    if (name == kMetadataKey) continue;
    all.push_back(
        &tensors_.emplace(name, parse_entry(file_, name, entry, data_start)).first->second);
  }
  check_coverage(std::move(all), *file_, data_start);
}

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) names.push_back(name);
  return names;
}

const StoredTensor& SafetensorsFile::at(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail_in(file_->path(), "tensor {} is missing", name);
  return found->second;
}

RawTensor::RawTensor(std::string name, const Tensor& tensor)
    : name(std::move(name)), type(kTypes[tensor.dtype()]), shape(tensor.shape()), bytes(tensor) {}

RawTensor::RawTensor(const StoredTensor& stored)
    : name(stored.name),
      type(stored.type),
      shape(stored.shape),
      bytes(stored.view_as(DType::kUInt8, {static_cast<std::int64_t>(stored.end - stored.begin)})) {
}

void write_safetensors(const std::filesystem::path& path, std::vector<RawTensor> tensors) {
  require(std::ranges::count(tensors, kMetadataKey, &RawTensor::name) == 0,
          "write_tensors: a tensor is named {}, which the format reserves", kMetadataKey);
  // Wide types go first, after a header padded to 8 bytes, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const RawTensor& tensor) {
    const std::size_t count = tensor.shape.product();  // With none, it may be of any width.
    return count == 0 ? std::numeric_limits<std::size_t>::max() : tensor.bytes.bytes() / count;
  });

  std::string header = fmt::format(R"({{"{}":{{"format":"pt"}})", kMetadataKey);
  std::vector<std::string_view> pieces;
  std::size_t offset = 0;
  for (const auto& [name, type, shape, tensor] : tensors) {
    header += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                          json_string(name), type, shape, offset, offset + tensor.bytes());
    pieces.emplace_back(tensor.data_as<const char>(), tensor.bytes());
    offset += tensor.bytes();
  }
  header += '}';
  header.resize(round_up(header.size(), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{header.size()});
  pieces.insert(pieces.begin(), {std::string_view(length.data(), length.size()), header});
  write_atomically(path, pieces);
}

}  // namespace expertile::io
