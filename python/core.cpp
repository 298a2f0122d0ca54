// expertile._core: the C++ API, with names in place of enumerators. The Python package adds
// signatures, defaults and documentation.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "call.hpp"
#include "expertile/expertile.hpp"
#include "operations.hpp"

namespace expertile::python {
namespace {

using MaybeTensor = std::optional<Tensor>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Stream stream_at(std::uintptr_t address) { return {std::bit_cast<void*>(address)}; }

/// An argument that may be any object, even None, since the function itself checks it.
constexpr auto kAny = nb::arg().none();

/// A message may quote a damaged file or a path, so it need not be valid UTF-8.
void raise(nb::handle type, const Error& error) {
  const std::string text = error.what();
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
  PyErr_SetObject(type.ptr(), message.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto own = [](const char* name) -> nb::object {
    return nb::module_::import_("expertile._errors").attr(name);
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const CheckpointError& error) {
    raise(own("CheckpointError"), error);
  } catch (const DeviceError& error) {
    raise(own("DeviceError"), error);
  } catch (const ValueError& error) {
    raise(PyExc_ValueError, error);
  } catch (const TypeError& error) {
    raise(PyExc_TypeError, error);
  }
}

void bind_devices(nb::module_& module) {
  nb::class_<BackendStatus>(module, "BackendStatus")
      .def_ro("name", &BackendStatus::name)
      .def_prop_ro("device", [](const BackendStatus& status) { return status.device.str(); })
      .def_ro("available", &BackendStatus::available)
      .def_ro("detail", &BackendStatus::detail);
  module.def("backends", &backends, WithoutGil());
  module.def("default_device", [] { return default_device().str(); }, WithoutGil());
  module.def("version", &version);
}

void bind_quantization(nb::module_& module) {
  const auto construct = [](QuantizedTensor* self, const Tensor& codes, const Tensor& scales,
                            const std::variant<float, Tensor>& global_scale,
                            std::string_view format, std::string_view layout) {
    std::visit(
        [&](const auto& global) {
          new (self) QuantizedTensor(codes, scales, global, parse_format(format),
                                     parse_scale_layout(layout));
        },
        global_scale);
  };
  nb::class_<QuantizedTensor>(module, "QuantizedTensor")
      .def("__init__", construct)
      .def_prop_ro("shape", [](const QuantizedTensor& self) { return to_tuple(self.shape()); })
      .def_prop_ro("device", [](const QuantizedTensor& self) { return self.device().str(); })
      .def(
          "dequantize",
          [](const QuantizedTensor& self, const Tensor& out, std::uintptr_t stream) {
            self.dequantize(out, stream_at(stream));
          },
          WithoutGil())
      .def("scales_shape",
           [](const QuantizedTensor& self, std::string_view layout) {
             return to_tuple(self.scales_shape(parse_scale_layout(layout)));
           })
      .def(
          "copy_scales",
          [](const QuantizedTensor& self, std::string_view layout, const Tensor& out,
             std::uintptr_t stream) {
            self.copy_scales(parse_scale_layout(layout), out, stream_at(stream));
          },
          WithoutGil());
  module.def("quantized_shapes", [](const Tensor& weight, std::string_view format) {
    const QuantizedShapes shapes = quantized_shapes(weight.shape(), parse_format(format));
    return nb::make_tuple(nb::make_tuple(to_tuple(shapes.codes), name_of(shapes.codes_dtype)),
                          nb::make_tuple(to_tuple(shapes.scales), name_of(shapes.scales_dtype)),
                          nb::make_tuple(to_tuple(shapes.global_scale), name_of(DType::kFloat32)));
  });
  module.def(
      "quantize",
      [](const Tensor& weight, const QuantizedTensor& out, std::uintptr_t stream) {
        quantize(weight, out, stream_at(stream));
      },
      WithoutGil());
}

void bind_grouped_gemm(nb::module_& module) {
  nb::class_<PackedTensor>(module, "PackedTensor")
      .def_prop_ro("shape", [](const PackedTensor& self) { return to_tuple(self.shape()); })
      .def_prop_ro("device", [](const PackedTensor& self) { return self.device().str(); })
      .def_prop_ro("bytes", &PackedTensor::bytes);
  module.def("pack", [](const Weight& weight) { return pack(weight); }, WithoutGil());
  nb::class_<GroupedGemm>(module, "GroupedGemm")
      .def(nb::init<>())
      .def("add", &GroupedGemm::add)
      .def("run", &GroupedGemm::run)
      .def("run_stack", &GroupedGemm::run_stack);
}

void bind_routing(nb::module_& module) {
  const auto construct = [](Routing* self, int top_k, const Score& score, bool renormalize,
                            float scale, int groups, int top_groups, std::string_view group_rank,
                            std::string_view precision) {
    new (self) Routing{.top_k = top_k,
                       .score = score,
                       .renormalize = renormalize,
                       .scale = scale,
                       .groups = groups,
                       .top_groups = top_groups,
                       .group_rank = parse_group_rank(group_rank),
                       .precision = parse_precision(precision)};
    self->validate();
  };
  nb::class_<Score>(module, "Score");  // NOLINT(bugprone-unused-raii)
  module.def("parse_score", &parse_score);
  nb::class_<Routing>(module, "Routing")
      .def("__init__", construct)
      .def("fields", [](const Routing& self) {
        return nb::make_tuple(self.top_k, self.score.name(), self.renormalize, self.scale,
                              self.groups, self.top_groups, name_of(self.group_rank),
                              name_of(self.precision));
      });
  module.def("route", &run_route, kAny, nb::arg(), kAny);
  module.def("topk", &run_topk, kAny, kAny, kAny, kAny, kAny);
}

ExpertsOptions experts_options(std::optional<std::string_view> device, std::string_view activations,
                               bool batch_invariant) {
  return {.batch_invariant = batch_invariant,
          .device = device ? std::optional(Device::parse(*device)) : std::nullopt,
          .activations = parse_activations(activations)};
}

void bind_experts(nb::module_& module) {
  const auto construct = [](Experts* self, const std::optional<Projection>& gate,
                            const Projection& up, const Projection& down,
                            const Activation& activation, const MaybeTensor& gate_bias,
                            const MaybeTensor& up_bias, const MaybeTensor& down_bias,
                            bool weights_on_input, bool batch_invariant,
                            std::optional<std::string_view> device, std::string_view activations) {
    new (self)
        Experts({gate, up, down, activation, {gate_bias, up_bias, down_bias}, weights_on_input},
                experts_options(device, activations, batch_invariant));
  };
  nb::class_<Activation>(module, "Activation").def_prop_ro("name", &Activation::name);
  module.def("parse_activation", &parse_activation);
  module.def("clamped_swiglu", [](float limit, float alpha, float beta) {
    return Activation(ClampedSwiglu{limit, alpha, beta});
  });
  const auto from_checkpoint = [](const std::filesystem::path& folder, std::optional<int> layer,
                                  std::string_view device, const Part& experts, const Part& width,
                                  std::optional<std::string_view> format,
                                  std::string_view activations, bool batch_invariant) {
    const ExpertsOptions options = experts_options(device, activations, batch_invariant);
    const auto quantize = format ? std::optional(parse_format(*format)) : std::nullopt;
    return Experts(read_experts(folder, layer, {experts, width, quantize, Device::parse(device)}),
                   options);
  };
  nb::class_<Part>(module, "Part").def(nb::init<int, int>());
  nb::class_<Experts>(module, "Experts")
      .def("__init__", construct, WithoutGil())
      .def_static("from_checkpoint", from_checkpoint, WithoutGil())
      .def_prop_ro("count", &Experts::count)
      .def_prop_ro("hidden_size", &Experts::hidden_size)
      .def_prop_ro("intermediate_size", &Experts::intermediate_size)
      .def_prop_ro("activation", &Experts::activation, nb::rv_policy::copy)
      .def_prop_ro("weight_bytes", &Experts::weight_bytes)
      .def_prop_ro("device", [](const Experts& self) { return self.device().str(); })
      .def("run", &run_experts, kAny, kAny, kAny);
}

void bind_checkpoint(nb::module_& module) {
  const auto read = [](const Checkpoint& self, const std::string& name) {
    return to_torch(self.read(name));
  };
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<std::filesystem::path>())
      .def("names", &Checkpoint::names)
      .def("read", read);
  module.def("moe_layers", &moe_layers);
}

void bind_moe(nb::module_& module) {
  const auto from_checkpoint = [](const std::filesystem::path& folder, std::optional<int> layer,
                                  std::string_view device, std::string_view activations,
                                  bool batch_invariant) {
    return MoE::from_checkpoint(folder, layer,
                                experts_options(device, activations, batch_invariant));
  };
  nb::class_<RouterExtras>(module, "RouterExtras")
      .def(nb::init<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor>());
  nb::class_<Latent>(module, "Latent").def(nb::init<Weight, Weight, MaybeTensor, float>());
  nb::class_<MoE>(module, "MoE")
      .def(nb::init<const Tensor&, const Routing&, Experts, std::optional<Experts>,
                    const MaybeTensor&, const RouterExtras&, const std::optional<Latent>&>(),
           WithoutGil())
      .def_static("from_checkpoint", from_checkpoint, WithoutGil())
      .def_prop_ro("routing", &MoE::routing, nb::rv_policy::copy)
      .def_prop_ro("experts", &MoE::experts, nb::rv_policy::copy)
      .def_prop_ro("shared", &MoE::shared, nb::rv_policy::copy)
      .def_prop_ro("hidden_size", &MoE::hidden_size)
      .def_prop_ro("needs_token_ids", &MoE::needs_token_ids)
      .def("run", &run_moe, kAny, kAny)
      .def("run_with_aux", &run_moe_with_aux, kAny, kAny);
}

}  // namespace
}  // namespace expertile::python

NB_MODULE(_core, module) {
  using namespace expertile::python;
  // Other packages keep modules alive past the exit, and our objects with them.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(&translate);
  bind_call(module);
  bind_devices(module);
  bind_quantization(module);
  bind_grouped_gemm(module);
  bind_routing(module);
  bind_experts(module);
  bind_moe(module);
  bind_checkpoint(module);
}
