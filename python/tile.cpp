// expertile.tile._native: the tile language's C++ API, on the classes of expertile.tile.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "expertile/activation.hpp"
#include "expertile/score.hpp"
#include "expertile/tile/kernel.hpp"
#include "expertile/tile/operations.hpp"
#include "tensor.hpp"
#include "tile_launch.hpp"

namespace nb = nanobind;
namespace tl = expertile::tile;

namespace {

/// What a Python `tensor` keeps of its value.
struct Handle {
  tl::Value value;
};

}  // namespace

namespace nanobind::detail {

// NOLINTBEGIN(bugprone-exception-escape, readability-identifier-naming): nanobind's protocol.
template <>
struct type_caster<tl::Value> {
  NB_TYPE_CASTER(tl::Value, const_name("tensor"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if (expertile::python::read_number(source, value)) return true;
    Handle kept;
    if (!try_cast(getattr(source, "handle", none()), kept)) return false;
    value = kept.value;
    return true;
  }

  static handle from_cpp(const tl::Value& value, rv_policy /*policy*/, cleanup_list* /*cleanup*/) {
    const object make = module_::import_("expertile.tile._tensor").attr("tensor");
    return make(Handle{value}, value.type().element().str(),
                expertile::python::to_tuple(value.shape()))
        .release();
  }
};

template <>
struct type_caster<tl::Operand> : type_caster<tl::Value> {
  template <class>
  using Cast = tl::Operand;
  explicit operator tl::Operand() const { return value; }
};

template <>
struct type_caster<expertile::Shape> {
  NB_TYPE_CASTER(expertile::Shape, const_name("tuple[int, ...]"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    std::vector<std::int64_t> extents;
    if (!try_cast(source, extents) || extents.size() > expertile::Shape::kMaxRank) return false;
    value = expertile::Shape(extents);
    return true;
  }
};
// NOLINTEND(bugprone-exception-escape, readability-identifier-naming)

}  // namespace nanobind::detail

namespace {

using Name = std::string_view;
using Maybe = std::optional<tl::Value>;
using tl::Value;
using tl::Values;

std::optional<tl::Scalar> scalar_named(Name name) {
  if (name.empty()) return std::nullopt;
  return tl::Type::parse(name).scalar;
}

void bind_values(nb::module_& module) {
  nb::class_<Handle>(module, "Handle");  // NOLINT(bugprone-unused-raii)
  module.def("set_source_line", &tl::set_source_line);
  module.def("program_id", [](int axis) { return tl::program_id(axis); });
  module.def("num_programs", [](int axis) { return tl::num_programs(axis); });
  module.def("arange", [](std::int64_t start, std::int64_t end) { return tl::arange(start, end); });
  module.def("full", [](const expertile::Shape& shape, const Value& value, Name type) {
    return tl::full(shape, value, tl::Type::parse(type));
  });
  module.def("to_tensor", &tl::to_tensor);
  module.def("binary", &tl::binary);
  module.def("unary", &tl::unary);
  module.def("cdiv", &tl::cdiv);
  module.def("minimum", &tl::minimum);
  module.def("maximum", &tl::maximum);
  module.def("clamp", &tl::clamp);
  module.def("where", &tl::where);
  module.def("cast", [](const Value& x, Name type, Name rounding, bool bits) {
    return bits ? tl::bitcast(x, tl::Type::parse(type))
                : tl::cast(x, tl::Type::parse(type), rounding);
  });
  module.def("math", [](Name name, const Values& in) { return tl::math(name, in); });
  module.def("libdevice", [](Name name, const Values& in) { return tl::libdevice(name, in); });
  module.def("libdevice_overloads", [] {
    nb::list overloads;
    for (const auto& [name, parameters, result] : tl::libdevice_overloads()) {
      nb::list types;
      for (const tl::Type& type : parameters) types.append(type.str());
      overloads.append(nb::make_tuple(name, nb::tuple(types), result.str()));
    }
    return overloads;
  });

  module.def("broadcast", [](const Values& values) { return tl::broadcast(values); });
  module.def("broadcast_to", &tl::broadcast_to);
  module.def("reshape", &tl::reshape);
  module.def("expand_dims", &tl::expand_dims);
  module.def("permute", &tl::permute);
  module.def("flip", &tl::flip);
  module.def("cat", &tl::cat);
  module.def("join", &tl::join);
  module.def("interleave", &tl::interleave);
  module.def("split", &tl::split);
  module.def("gather", &tl::gather);
}

void bind_memory(nb::module_& module) {
  using tl::Access;
  using tl::BlockPointer;
  nb::class_<Access>(module, "Access")
      .def(nb::init<Maybe, Maybe, std::string, std::string, bool>());
  nb::class_<BlockPointer>(module, "Block")
      .def(nb::init<Value, Values, Values, Values, expertile::Shape, tl::Axes, std::string>())
      .def("parts", [](const BlockPointer& block) {
        return nb::make_tuple(block.base, block.shape, block.strides, block.offsets);
      });
  module.def("load",
             [](const Value& pointer, const Access& how) { return tl::load(pointer, how); });
  module.def("store", [](const Value& pointer, const Value& x, const Access& how) {
    tl::store(pointer, x, how);
  });
  module.def("load_block",
             [](const BlockPointer& block, const Access& how) { return tl::load(block, how); });
  module.def("store_block", [](const BlockPointer& block, const Value& x, const Access& how) {
    tl::store(block, x, how);
  });
  module.def("atomic_block", [](Name name, const BlockPointer& block, const Value& x) {
    tl::atomic(name, block, x);
  });
  module.def("atomic", [](Name name, const Value& pointer, const Value& x, const Maybe& mask,
                          const std::string& sem, const std::string& scope) {
    return tl::atomic(name, pointer, x, mask, {sem, scope});
  });
  module.def("atomic_cas", [](const Value& pointer, const Value& expected, const Value& x,
                              const std::string& sem, const std::string& scope) {
    return tl::atomic_cas(pointer, expected, x, {sem, scope});
  });
  module.def("make_block_ptr", &tl::make_block_ptr);
  module.def("make_tensor_descriptor", &tl::make_tensor_descriptor);
  module.def("advance",
             [](const BlockPointer& block, const Values& by) { return tl::advance(block, by); });
  module.def("hint", &tl::hint);
  module.def("device_assert", &tl::device_assert);
  module.def("device_print", [](Name prefix, const Values& values, bool hex) {
    tl::device_print(prefix, values, hex);
  });
  module.def("debug_barrier", &tl::debug_barrier);
}

void bind_collectives(nb::module_& module) {
  using Axis = std::optional<int>;
  module.def("dot", [](const Value& a, const Value& b, const Maybe& sums,
                       const std::string& precision, Name out, std::int64_t imprecise) {
    return tl::dot(a, b, {sums, precision, tl::Type::parse(out).scalar, imprecise});
  });
  nb::class_<tl::Scaled>(module, "Scaled").def(nb::init<Value, Maybe, std::string, bool>());
  module.def("dot_scaled", [](const tl::Scaled& a, const tl::Scaled& b, const Maybe& sums) {
    return tl::dot_scaled(a, b, sums);
  });
  module.def("reduce", [](const Values& in, Axis axis, const tl::Combiner& combine,
                          bool keep_dims) { return tl::reduce(in, axis, combine, keep_dims); });
  module.def("associative_scan",
             [](const Values& in, int axis, const tl::Combiner& combine, bool reverse) {
               return tl::associative_scan(in, axis, combine, reverse);
             });
  module.def("sum", [](const Value& x, Axis axis, bool keep_dims, Name type) {
    return tl::sum(x, axis, keep_dims, scalar_named(type));
  });
  module.def("cumsum", [](const Value& x, int axis, bool reverse, Name type) {
    return tl::cumsum(x, axis, reverse, scalar_named(type));
  });
  module.def("max", &tl::max);
  module.def("min", &tl::min);
  module.def("max_with_indices", &tl::max_with_indices);
  module.def("min_with_indices", &tl::min_with_indices);
  module.def("xor_sum", &tl::xor_sum);
  module.def("reduce_or", &tl::reduce_or);
  module.def("cumprod", &tl::cumprod);
  module.def("softmax", &tl::softmax);
  module.def("sort", &tl::sort);
  module.def("topk", &tl::topk);
  module.def("histogram", &tl::histogram);

  module.def("branch", &tl::branch);
  module.def("for_range", &tl::for_range);
  module.def("while_loop",
             [](const Values& initial, const std::function<Value(const Values&)>& condition,
                const tl::Combiner& body) { return tl::while_loop(initial, condition, body); });
}

void bind_kernel(nb::module_& module) {
  const auto trace = [](tl::Kernel* self, Name name, const std::vector<std::string>& parameters,
                        const std::function<void(const Values&)>& body, bool debug) {
    std::vector<tl::Type> types;
    for (const std::string& parameter : parameters) types.push_back(tl::Type::parse(parameter));
    new (self) tl::Kernel(name, types, body, {debug});
  };
  nb::class_<tl::Kernel>(module, "Kernel")
      .def("__init__", trace)
      .def("__str__", &tl::Kernel::str)
      .def("cuda_source", [](const tl::Kernel& self, int warps, const nb::list& words) {
        return self.cuda_source(expertile::python::arguments_of(self, {}, words), warps);
      });
  module.def("launch", &expertile::python::launch);
  module.def("dispatch", &expertile::python::dispatch);
}

/// The classes of the results are those of expertile._core.
void bind_layer_functions(nb::module_& module) {
  using Body = std::function<Value(const Values&)>;
  using expertile::Activation;
  module.def("activation", [](Name name, int arity, const Body& body) {
    if (arity == 1) return Activation(name, [&](const Value& up) { return body({up}); });
    return Activation(name, [&](const Value& gate, const Value& up) { return body({gate, up}); });
  });
  module.def("score", [](Name name, int arity, const Body& body) {
    return expertile::Score(name, [&](const Value& logits, const Value& experts) {
      return body(arity == 1 ? Values{logits} : Values{logits, experts});
    });
  });
}

}  // namespace

NB_MODULE(_native, module) {
  const nb::exception<tl::KernelError> registered(module, "KernelError", PyExc_RuntimeError);
  bind_values(module);
  bind_memory(module);
  bind_collectives(module);
  bind_kernel(module);
  bind_layer_functions(module);
}
