#include "ops/grouped_gemm.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <utility>

#include "base/check.hpp"
#include "ops/argument.hpp"

namespace expertile {
namespace ops {
namespace {

constexpr std::int64_t kMaxCount = std::numeric_limits<std::int32_t>::max();

/// Either side of a product, however it is held.
struct Operand {
  Shape shape;
  Encoding encoding;
  Device device;
  const Tensor* values;  ///< Dense values or codes; null if packed.
  int group = Packing::kLeastGroup;

  bool is_dense() const { return !is_quantized(encoding); }
  bool is_packed() const { return values == nullptr; }
  std::string_view packing() const { return is_packed() ? "packed" : "not packed"; }
};

Operand describe(std::string_view operation, std::string_view name, const Tensor& dense) {
  Argument(operation, name, dense).floating().aligned();
  require<TypeError>(dense.device().is_cpu() || dense.dtype() != DType::kFloat32,
                     "{}: {} is float32, expected float16 or bfloat16 on a GPU", operation, name);
  return {dense.shape(), dense_encoding(dense.dtype()), dense.device(), &dense};
}

Operand describe(std::string_view /*operation*/, std::string_view /*name*/,
                 const QuantizedTensor& quantized) {
  return {quantized.shape(), encoding_of(quantized), quantized.device(), &quantized.codes(),
          packing_of(quantized).group};
}

Operand describe(std::string_view /*operation*/, std::string_view /*name*/,
                 const PackedTensor& packed) {
  const PackedSpec& spec = packed.matrices().spec();
  return {spec.shape, spec.packing.encoding, spec.device, nullptr, spec.packing.group};
}

template <class Variant>
Operand operand_of(std::string_view operation, std::string_view name, const Variant& operand) {
  return std::visit([&](const auto& held) { return describe(operation, name, held); }, operand);
}

void check_widths(std::string_view operation, std::string_view name, const Shape& shape) {
  require(shape[-2] <= kMaxGemmWidth && shape[-1] <= kMaxGemmWidth,
          "{}: {} has shape {}, expected N and K of at most {}", operation, name, shape,
          kMaxGemmWidth);
}

/// Misses only overlaps that would take a search through the strides to find.
bool plainly_overlap(const Tensor& one, const Tensor& other) {
  if (one.size() == 0 || other.size() == 0) return false;
  const auto start = reinterpret_cast<std::uintptr_t>(one.data());
  const auto other_start = reinterpret_cast<std::uintptr_t>(other.data());
  if (!one.is_contiguous() || !other.is_contiguous()) return start == other_start;
  return start < other_start + other.bytes() && other_start < start + one.bytes();
}

/// The checks of one group, whose errors name it.
class GroupCheck {
 public:
  GroupCheck(const GemmGroup& group, std::size_t index, bool stacked)
      : name_(stacked ? "grouped_gemm" : name_group(index)),
        a_(operand_of(name_, "a", group.a)),
        b_(operand_of(name_, "b", group.b)),
        out_(group.out) {}
  GroupCheck(const GroupCheck&) = delete;

  const Operand& a() const { return a_; }
  const Operand& b() const { return b_; }

  /// Returns the number of products.
  std::int64_t check_product(const GroupCheck& first) const {
    require(a_.shape.rank() == 2 || a_.shape.rank() == 3,
            "{}: a has shape {}, expected [M, K] or [G, M, K]", name_, a_.shape);
    const bool batched = a_.shape.rank() == 3;
    if (batched) {
      require(b_.shape.rank() == 3 && b_.shape[0] == a_.shape[0] && b_.shape[2] == a_.shape[2],
              "{}: b has shape {}, expected [{}, N, {}] for a of {}", name_, b_.shape, a_.shape[0],
              a_.shape[2], a_.shape);
    } else {
      require(b_.shape.rank() == 2 && b_.shape[1] == a_.shape[1],
              "{}: b has shape {}, expected [N, {}] for a of {}{}", name_, b_.shape, a_.shape[1],
              a_.shape, b_.shape.rank() == 3 ? ", or else offsets" : "");
    }
    check_like(first);
    check_common(first);
    return batched ? a_.shape[0] : 1;
  }

  /// Returns the number of products.
  std::int64_t check_stack(const Tensor& offsets) const {
    require(a_.shape.rank() == 2, "{}: a has shape {}, expected [M, K] with offsets", name_,
            a_.shape);
    require(b_.shape.rank() == 3 && b_.shape[2] == a_.shape[1],
            "{}: b has shape {}, expected [G, N, {}] for a of {} with offsets", name_, b_.shape,
            a_.shape[1], a_.shape);
    check_common(*this);
    Argument(name_, "offsets", offsets)
        .on(a_.device)
        .of(DType::kInt32)
        .shaped({b_.shape[0]})
        .aligned();
    return b_.shape[0];
  }

  /// One kernel reads every packed b. `usual` is set by the first that has any K.
  void check_packed_group(std::optional<int>& usual) const {
    if (!b_.is_packed() || b_.shape[-1] == 0) return;
    usual = usual.value_or(b_.group);
    require<TypeError>(b_.group == *usual,
                       "{}: b is packed with a scale for every {} weights, expected one for every "
                       "{} like those before it",
                       name_, b_.group, *usual);
  }

 private:
  std::string_view name_group(std::size_t index) {
    return {text_.data(), fmt::format_to(text_.data(), "grouped_gemm: group {}", index)};
  }

  void check_like(const GroupCheck& first) const {
    require(a_.device == first.a_.device, "{}: a is on {}, expected {} like group 0", name_,
            a_.device, first.a_.device);
    require<TypeError>(a_.encoding == first.a_.encoding, "{}: a is {}, expected {} like group 0",
                       name_, name_of(a_.encoding), name_of(first.a_.encoding));
    require<TypeError>(b_.encoding == first.b_.encoding, "{}: b is {}, expected {} like group 0",
                       name_, name_of(b_.encoding), name_of(first.b_.encoding));
    require<TypeError>(b_.is_packed() == first.b_.is_packed(),
                       "{}: b is {}, expected it {} like group 0", name_, b_.packing(),
                       first.b_.packing());
  }

  void check_common(const GroupCheck& first) const {
    require(a_.shape[-2] <= kMaxCount, "{}: a has shape {}, expected M below 2^31", name_,
            a_.shape);
    check_widths(name_, "b", b_.shape);
    require(b_.device == a_.device, "{}: b is on {}, expected {} like a", name_, b_.device,
            a_.device);
    require<TypeError>(
        a_.device.is_cpu() || !a_.is_dense() || !b_.is_dense() || b_.encoding == a_.encoding,
        "{}: b is {}, expected {} like a on a GPU", name_, name_of(b_.encoding),
        name_of(a_.encoding));
    require<TypeError>(a_.device.is_cpu() || a_.is_dense() || a_.encoding == Encoding::kNvfp4,
                       "{}: a is {}, expected float16, bfloat16 or nvfp4 on a GPU", name_,
                       name_of(a_.encoding));
    require<TypeError>(
        a_.device.is_cpu() || b_.is_dense() || b_.is_packed() || b_.encoding == Encoding::kNvfp4,
        "{}: b is {} as it is stored, expected `pack(b)`: a GPU reads only nvfp4 and dense weights "
        "as they are stored",
        name_, name_of(b_.encoding));

    Argument(name_, "out", out_)
        .on(a_.device)
        .floating()
        .shaped(a_.shape.with_last(b_.shape[-2]))
        .aligned()
        .without_overlap();
    require<TypeError>(out_.dtype() == first.out_.dtype(),
                       "{}: out is {}, expected {} like group 0", name_, out_.dtype(),
                       first.out_.dtype());
    for (const auto& [name, values] : {std::pair{"a", a_.values}, {"b", b_.values}}) {
      require(values == nullptr || !plainly_overlap(out_, *values),
              "{}: out overlaps {}, expected memory of its own", name_, name);
    }
  }

  std::array<char, 48> text_{};  ///< Holds the name, since a call may not allocate.
  std::string_view name_;
  Operand a_;
  Operand b_;
  const Tensor& out_;
};

}  // namespace

PackedSpec describe_packed(const Weight& weight) {
  const Operand operand = operand_of("pack", kPackedProjection, weight);
  const Shape& shape = operand.shape;
  require(shape.rank() == 2 || (shape.rank() == 3 && shape[0] <= kMaxCount),
          "pack: weight has shape {}, expected [N, K], or [G, N, K] with G below 2^31", shape);
  check_widths("pack", kPackedProjection, shape);
  return {.shape = shape, .packing = {operand.encoding, operand.group}, .device = operand.device};
}

GroupedGemmCall describe_grouped_gemm(std::span<const GemmGroup> groups, const Tensor* offsets) {
  const GroupCheck first(groups[0], 0, offsets != nullptr);
  std::int64_t products =
      offsets == nullptr ? first.check_product(first) : first.check_stack(*offsets);
  std::optional<int> packed_group;
  first.check_packed_group(packed_group);
  for (std::size_t index = 1; index < groups.size() && products <= kMaxCount; ++index) {
    const GroupCheck next(groups[index], index, false);
    products += std::min(next.check_product(first), kMaxCount + 1);
    next.check_packed_group(packed_group);
  }
  require(products <= kMaxCount, "grouped_gemm: there are {} products or more, expected below 2^31",
          products);
  return {.groups = groups,
          .offsets = offsets,
          .a = first.a().encoding,
          .b = {first.b().encoding, packed_group.value_or(Packing::kLeastGroup)},
          .b_packed = first.b().is_packed(),
          .out = groups[0].out.dtype()};
}

}  // namespace ops

PackedTensor::PackedTensor(std::shared_ptr<const ops::PackedMatrices> matrices)
    : matrices_(std::move(matrices)) {
  require(matrices_ != nullptr, "PackedTensor: matrices is null, expected what `pack` makes");
}

const Shape& PackedTensor::shape() const { return matrices_->spec().shape; }
Device PackedTensor::device() const { return matrices_->spec().device; }
std::size_t PackedTensor::bytes() const { return matrices_->bytes(); }

}  // namespace expertile
