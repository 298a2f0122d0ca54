// Between `Tensor` and DLPack, through which the frameworks describe their arrays.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "expertile/error.hpp"
#include "expertile/tensor.hpp"

namespace expertile::python {

namespace nb = nanobind;

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype element(Code code, std::uint8_t bits, std::uint16_t lanes = 1) {
  return {static_cast<std::uint8_t>(code), bits, lanes};
}

inline constexpr auto kElements = std::to_array<std::pair<nb::dlpack::dtype, DType>>({
    {element(Code::Bfloat, 16), DType::kBFloat16},
    {element(Code::Float, 16), DType::kFloat16},
    {element(Code::Float, 32), DType::kFloat32},
    {element(Code::Float, 64), DType::kFloat64},
    {element(Code::Int, 32), DType::kInt32},
    {element(Code::Int, 64), DType::kInt64},
    {element(Code::UInt, 8), DType::kUInt8},
    {element(Code::Float8_E4M3FN, 8), DType::kFloat8E4M3},
    {element(Code::Float4_E2M1FN, 4, 2), DType::kUInt8},
    {element(Code::Float8_E8M0FNU, 8), DType::kUInt8},
});

/// The first row of `kElements` for which `matches(element, dtype)` holds.
const auto& find_element(const auto& matches) {
  for (const auto& row : kElements) {
    if (matches(row.first, row.second)) return row;
  }
  throw TypeError("no operation takes that element type");
}

inline DType dtype_of(nb::dlpack::dtype wanted) {
  return find_element([&](nb::dlpack::dtype element, DType) { return element == wanted; }).second;
}

inline DType dtype_named(std::string_view name) {
  return find_element([&](nb::dlpack::dtype, DType own) { return name_of(own) == name; }).second;
}

inline nb::dlpack::dtype element_of(DType dtype) {
  return find_element([&](nb::dlpack::dtype, DType own) { return own == dtype; }).first;
}

inline Device device_of(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Device::cuda(device.device_id);
    default:
      throw ValueError("it is neither on the CPU nor on a CUDA device");
  }
}

inline nb::dlpack::device place_of(Device device) {
  return {device.is_cpu() ? nb::device::cpu::value : nb::device::cuda::value, device.index};
}

inline Shape shape_at(const std::int64_t* values, std::size_t rank) {
  return Shape(std::span(values, rank));
}

/// A view that does not keep the memory alive.
inline Tensor borrowed(const nb::dlpack::dltensor& array) {
  return {static_cast<std::byte*>(array.data) + array.byte_offset, dtype_of(array.dtype),
          shape_at(array.shape, array.ndim), shape_at(array.strides, array.ndim),
          device_of(array.device)};
}

/// A view of a DLPack capsule, or of an object that makes one. `stored_as`, if not empty, names the
/// type of elements that were exported as plain integers.
inline Tensor imported(nb::handle exporter, std::string_view stored_as) {
  // With no constraint on type, order or device, nanobind has nothing to convert.
  auto array = std::make_shared<nb::ndarray<nb::ro>>();
  if (!nb::try_cast(exporter, *array, /*convert=*/false)) {
    throw TypeError("DLPack cannot describe its element type or its strides");
  }
  return {const_cast<void*>(array->data()),
          stored_as.empty() ? dtype_of(array->dtype()) : dtype_named(stored_as),
          shape_at(array->shape_ptr(), array->ndim()),
          shape_at(array->stride_ptr(), array->ndim()),
          device_of({array->device_type(), array->device_id()}),
          array};
}

/// Shares a contiguous tensor of the host, which owns its memory.
inline nb::ndarray<nb::pytorch> to_torch(const Tensor& tensor) {
  const nb::capsule owner(new Tensor(tensor),
                          [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return {
      tensor.data(),         shape.size(), shape.data(), owner, nullptr, element_of(tensor.dtype()),
      nb::device::cpu::value};
}

inline nb::tuple to_tuple(const Shape& shape) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(shape.rank()));
  for (int axis = 0; axis < shape.rank(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, nb::int_(shape[axis]).release().ptr());
  }
  return tuple;
}

/// DLPack's `DLManagedTensorVersioned`, which nanobind does not declare.
struct ManagedArray {
  std::array<std::uint32_t, 2> version;
  void* context;
  void (*deleter)(ManagedArray*);
  std::uint64_t flags;
  nb::dlpack::dltensor array;
};

/// DLPack's `DLPackExchangeAPI`: what a framework offers in C, as `__dlpack_c_exchange_api__` of
/// its array type. Each function returns 0 on success. None touches a stream.
struct ExchangeApi {
  static constexpr std::uint32_t kMajorVersion = 1;
  using SetError = void (*)(void* context, const char* kind, const char* message);

  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_api;
  int (*allocate)(nb::dlpack::dltensor* like, ManagedArray** out, void* context, SetError);
  int (*share)(void* object, ManagedArray** out);
  int (*adopt)(ManagedArray* array, void** object);
  int (*describe)(void* object, nb::dlpack::dltensor* out);  ///< May be null.
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

}  // namespace expertile::python
