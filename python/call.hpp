// Between the caller's arrays and the library, which wants views, outputs, workspace and a stream.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "expertile/launches.hpp"
#include "tensor.hpp"

namespace expertile::python {

struct Framework;

/// A new array of the caller's framework, and its memory.
struct Output {
  nb::object array;
  Tensor view;
};

/// One call of an operation. Its leading array decides the framework, device and stream. A view is
/// valid while its array lives.
class Call {
 public:
  Call(std::string_view operation, std::string_view name, nb::handle array);

  const Tensor& lead() const { return lead_; }
  /// The product of the leading array's extents, but for the last.
  std::int64_t rows() const;

  /// A further input.
  Tensor view(std::string_view name, nb::handle array) const;
  /// An output that the caller gave.
  Tensor destination(std::string_view name, nb::handle array) const;
  Output output(const Shape& shape, DType dtype) const;
  Output output_like_lead() const;

  /// Calls `work(workspace, stream)` without the GIL.
  void run(std::size_t workspace_bytes, const auto& work) const {
    alignas(std::max_align_t) std::byte small[kSmallWorkspace];
    const bool is_small =
        workspace_bytes == 0 || (lead_.device().is_cpu() && workspace_bytes <= sizeof(small));
    const std::shared_ptr<void> large = is_small ? nullptr : allocate(workspace_bytes);
    const Stream current = stream();
    const auto queue = [&] {
      work(Workspace{is_small ? small : large.get(), workspace_bytes}, current);
    };
    {
      const nb::gil_scoped_release released;
      merge_launches(std::ref(queue));
    }
    finish();
  }

  Stream stream() const;
  /// Waits for the stream.
  void wait() const;
  /// Waits if the framework would not wait by itself for what was queued.
  void finish() const;

 private:
  /// Up to here, a workspace on the CPU lies on the stack.
  static constexpr std::size_t kSmallWorkspace = 16 << 10;

  Tensor read(const Framework& framework, std::string_view name, nb::handle array) const;
  Output as_output(const nb::object& array) const;
  /// From the framework's allocator.
  std::shared_ptr<void> allocate(std::size_t bytes) const;

  std::string operation_;
  nb::object array_;
  const Framework& framework_;
  Tensor lead_;
};

/// Adds `Tensor` and `Call`.
void bind_call(nb::module_& module);

}  // namespace expertile::python
