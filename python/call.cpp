#include "call.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <forward_list>
#include <vector>

namespace expertile::python {

/// An array type, and the object of _frameworks.py that knows it. What each call needs of that
/// object is looked up once.
struct Framework {
  nb::object array_type;
  nb::object python;
  bool shares_stream = nb::cast<bool>(python.attr("shares_stream"));
  nb::object empty = python.attr("empty");
  nb::object empty_like = python.attr("empty_like");
  const ExchangeApi* exchange = nullptr;
  nb::object needs_view;  ///< Whether an array must go through `python.view` all the same.
};

namespace {

nb::object helper(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

[[noreturn]] void raise_wrong_type(std::string_view operation, std::string_view name,
                                   nb::handle value, std::string_view expected) {
  const nb::object error =
      helper("expertile._arguments", "wrong_type")(operation, name, value, expected);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

const ExchangeApi* exchange_api_in(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  const bool usable = api->major_version == ExchangeApi::kMajorVersion && api->describe != nullptr;
  return usable ? api : nullptr;
}

const Framework& framework_of(std::string_view operation, std::string_view name, nb::handle array) {
  // The GIL guards the list. It is never destroyed, since the interpreter ends before it would be.
  static auto& known = *new std::forward_list<Framework>;
  const nb::handle type = array.type();
  for (const Framework& framework : known) {
    if (framework.array_type.is(type)) return framework;
  }
  const nb::object python = helper("expertile._frameworks", "framework_of")(type);
  if (python.is_none()) raise_wrong_type(operation, name, array, "a PyTorch, NumPy or JAX array");
  Framework found{.array_type = nb::borrow(type), .python = python, .needs_view = {}};
  found.exchange = exchange_api_in(python.attr("exchange_api")(type));
  if (found.exchange != nullptr) found.needs_view = python.attr("needs_view");
  return known.emplace_front(std::move(found));
}

/// False if the framework must be asked in Python, which also words any error.
bool describe(const Framework& framework, nb::handle array, nb::dlpack::dltensor& description) {
  if (framework.exchange == nullptr) return false;
  if (framework.exchange->describe(array.ptr(), &description) == 0) return true;
  PyErr_Clear();
  return false;
}

Tensor view_in_python(const Framework& framework, nb::handle array) {
  return nb::cast<Tensor>(framework.python.attr("view")(array));
}

/// A new array on the CPU, in our own memory. It takes half as long as asking PyTorch for one.
Output adopted(const ExchangeApi& exchange, const Shape& shape, DType dtype) {
  constexpr std::size_t kAlignment = 64;
  auto bytes = static_cast<std::ptrdiff_t>(size_of(dtype));
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) throw std::bad_alloc();
  }
  // One allocation holds the description and then the elements. An aligned one would be slower.
  struct Header {
    ManagedArray managed;
    Shape shape;
    Shape strides;
  };
  auto* const header = new (operator new(sizeof(Header) + kAlignment + bytes))
      Header{{}, shape, shape.dense_strides()};
  auto* const end = reinterpret_cast<std::byte*>(header + 1);
  void* const data = end + -reinterpret_cast<std::uintptr_t>(end) % kAlignment;
  header->managed = {.version = {ExchangeApi::kMajorVersion, 0},
                     .context = header,
                     .deleter = [](ManagedArray* self) { operator delete(self->context); },
                     .flags = 0,
                     .array = {.data = data,
                               .device = place_of(Device::cpu()),
                               .ndim = shape.rank(),
                               .dtype = element_of(dtype),
                               .shape = &header->shape[0],
                               .strides = &header->strides[0]}};
  void* object = nullptr;
  if (exchange.adopt(&header->managed, &object) != 0) throw nb::python_error();
  return {nb::steal(static_cast<PyObject*>(object)),
          {data, dtype, shape, header->strides, Device::cpu()}};
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

/// As a Python string, of which there is one for each type.
nb::handle python_name(DType dtype) {
  static std::array<nb::handle, kElements.size()> names;
  nb::handle& name = names.at(static_cast<std::size_t>(dtype));
  if (!name.is_valid()) name = nb::cast(name_of(dtype)).release();
  return name;
}

}  // namespace

Call::Call(std::string_view operation, std::string_view name, nb::handle array)
    : operation_(operation),
      array_(nb::borrow(array)),
      framework_(framework_of(operation, name, array)),
      lead_(read(framework_, name, array)) {}

std::int64_t Call::rows() const {
  return lead_.shape().without_last(std::min(lead_.rank(), 1)).product();
}

Tensor Call::read(const Framework& framework, std::string_view name, nb::handle array) const {
  const auto message = [&](const std::string& cause) {
    const nb::object shape = array.attr("shape");
    return operation_ + ": " + std::string(name) + " (" + text_of(array.attr("dtype")) + " " +
           text_of(nb::list(nb::handle(shape))) + ") cannot be read: " + cause;
  };
  try {
    nb::dlpack::dltensor description;
    if (describe(framework, array, description) && framework.needs_view(array).is(Py_False)) {
      return borrowed(description);
    }
    return view_in_python(framework, array);
  } catch (const TypeError& error) {
    throw TypeError(message(error.what()));
  } catch (const ValueError& error) {
    throw ValueError(message(error.what()));
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_TypeError)) throw TypeError(message(text_of(error.value())));
    for (PyObject* const kind : {PyExc_BufferError, PyExc_RuntimeError, PyExc_ValueError}) {
      if (error.matches(kind)) throw ValueError(message(text_of(error.value())));
    }
    throw;
  }
}

Tensor Call::view(std::string_view name, nb::handle array) const {
  const Framework& framework = framework_of(operation_, name, array);
  Tensor tensor = read(framework, name, array);
  // On a GPU, nothing would keep the streams of two frameworks in order.
  if (!framework.python.type().is(framework_.python.type()) && !tensor.device().is_cpu()) {
    raise_wrong_type(operation_, name, array,
                     text_of(array_.type().attr("__name__")) + " like the first array");
  }
  return tensor;
}

Tensor Call::destination(std::string_view name, nb::handle array) const {
  Tensor tensor = view(name, array);
  if (!nb::cast<bool>(framework_of(operation_, name, array).python.attr("is_writable")(array))) {
    throw ValueError(operation_ + ": " + std::string(name) +
                     " is read-only, expected a writable array");
  }
  return tensor;
}

Output Call::as_output(const nb::object& array) const {
  nb::dlpack::dltensor description;
  return {array, describe(framework_, array, description) ? borrowed(description)
                                                          : view_in_python(framework_, array)};
}

Output Call::output(const Shape& shape, DType dtype) const {
  // Not on a GPU, where PyTorch's `record_stream` would ignore memory that it adopted.
  if (framework_.exchange != nullptr && lead_.device().is_cpu()) {
    return adopted(*framework_.exchange, shape, dtype);
  }
  return as_output(framework_.empty(array_, to_tuple(shape), python_name(dtype)));
}

Output Call::output_like_lead() const {
  if (lead_.device().is_cpu() || !lead_.is_contiguous())
    return output(lead_.shape(), lead_.dtype());
  return as_output(framework_.empty_like(array_));
}

std::shared_ptr<void> Call::allocate(std::size_t bytes) const {
  auto length = static_cast<std::int64_t>(bytes);
  if (framework_.exchange != nullptr) {
    nb::dlpack::dltensor like{.device = place_of(lead_.device()),
                              .ndim = 1,
                              .dtype = element_of(DType::kUInt8),
                              .shape = &length};
    ManagedArray* made = nullptr;
    const ExchangeApi::SetError ignore = [](void*, const char*, const char*) {};
    if (framework_.exchange->allocate(&like, &made, nullptr, ignore) == 0) {
      return {made->array.data, [made](void*) { made->deleter(made); }};
    }
    // Failing again below raises the framework's own error, such as torch.OutOfMemoryError.
  }
  const auto memory = std::make_shared<Output>(output({length}, DType::kUInt8));
  return {memory, memory->view.data()};
}

Stream Call::stream() const {
  Stream current;
  if (lead_.device().is_cpu()) return current;
  if (framework_.exchange == nullptr) {
    return {
        std::bit_cast<void*>(nb::cast<std::uintptr_t>(framework_.python.attr("stream")(array_)))};
  }
  const auto [type, index] = place_of(lead_.device());
  if (framework_.exchange->current_stream(type, index, &current.handle) != 0) {
    throw nb::python_error();
  }
  return current;
}

void Call::wait() const {
  const Stream current = stream();
  const nb::gil_scoped_release released;
  synchronize(lead_.device(), current);
}

void Call::finish() const {
  if (!framework_.shares_stream) wait();
}

void bind_call(nb::module_& module) {
  const auto construct = [](Tensor* self, nb::handle exporter, std::string_view stored_as) {
    new (self) Tensor(imported(exporter, stored_as));
  };
  nb::class_<Tensor>(module, "Tensor")
      .def("__init__", construct, nb::arg("exporter"), nb::arg("stored_as") = "");

  const auto output = [](const Call& self, const std::vector<std::int64_t>& shape,
                         std::string_view dtype) {
    const Output made = self.output(Shape(shape), dtype_named(dtype));
    return nb::make_tuple(made.array, made.view);
  };
  const auto run = [](const Call& self, nb::handle function, const nb::args& arguments) {
    function(*arguments, std::bit_cast<std::uintptr_t>(self.stream().handle));
    self.finish();
  };
  const auto any = nb::arg("array").none();
  nb::class_<Call>(module, "Call")
      .def(nb::init<std::string_view, std::string_view, nb::handle>(), nb::arg("operation"),
           nb::arg("name"), any)
      .def_prop_ro("lead", &Call::lead)
      .def("view", &Call::view, nb::arg("name"), any, nb::keep_alive<0, 3>())
      .def("destination", &Call::destination, nb::arg("name"), any, nb::keep_alive<0, 3>())
      .def("output", output)
      .def("run", run)
      .def("wait", &Call::wait);
}

}  // namespace expertile::python
