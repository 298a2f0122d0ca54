// The safetensors format: a 64-bit length, a JSON header of that length, then the tensors' bytes,
// end to end and with no promise of alignment.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "expertile/tensor.hpp"
#include "io/file.hpp"

namespace expertile::io {

/// The format's own limit.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

/// One tensor of a file, which lies wholly inside it.
struct StoredTensor {
  std::shared_ptr<const MappedFile> file;
  std::string name;
  std::string type;  ///< As the file spells it, such as "BF16". It need not be a DType.
  Shape shape;
  std::uint64_t begin = 0;  ///< Offsets in the file.
  std::uint64_t end = 0;

  bool is(DType dtype) const;
  /// Throws unless the type is one of `dtypes`. `role` says what the tensor should hold.
  const StoredTensor& of(std::initializer_list<DType> dtypes, std::string_view role) const;
  const StoredTensor& of(std::span<const std::string_view> types, std::string_view role) const;
  const StoredTensor& shaped(const Shape& expected) const;
  /// Read-only. It keeps the file mapped.
  Tensor view() const;
  /// The same bytes as something else, which must be as many.
  Tensor view_as(DType dtype, const Shape& other_shape) const;

  /// Throws "<file>: tensor <name> <problem>".
  [[noreturn]] void refuse(std::string_view problem) const;
};

class SafetensorsFile {
 public:
  /// Maps the file and checks all of its header against it. No tensor's bytes are read.
  explicit SafetensorsFile(const std::filesystem::path& path);

  std::vector<std::string> names() const;
  const StoredTensor& at(std::string_view name) const;

 private:
  std::shared_ptr<const MappedFile> file_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

/// A tensor to be written, whose type need not be a DType.
struct RawTensor {
  /// `tensor` is contiguous and on the host.
  RawTensor(std::string name, const Tensor& tensor);
  explicit RawTensor(const StoredTensor& stored);

  std::string name;
  std::string type;
  Shape shape;
  Tensor bytes;
};

void write_safetensors(const std::filesystem::path& path, std::vector<RawTensor> tensors);

}  // namespace expertile::io
