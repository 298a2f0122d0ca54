#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/strided.hpp"
#include "expertile/checkpoint_tools.hpp"
#include "io/config.hpp"
#include "io/layer.hpp"
#include "io/writer.hpp"

namespace expertile {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kMostShardBytes = std::uint64_t{4} << 30;
constexpr std::string_view kWeight = ".weight";

/// One projection of one expert, and the module that it becomes.
struct Module {
  std::string name;
  io::StoredMatrix stored;

  const Tensor& values() const { return std::get<Tensor>(stored.weight); }
};

/// Modules that share a global scale. Engines that fuse gate and up need theirs to be one.
using Tied = std::vector<Module>;

struct LayerPlan {
  int layer;
  std::vector<Tied> work;
};

/// compressed-tensors reads only matrices, so a stack becomes a module for each expert.
Module module_of(const io::StoredMatrix& stored, const std::string& name_if_stacked,
                 Format format) {
  const io::StoredTensor& tensor = *stored.values;
  const auto* const dense = std::get_if<Tensor>(&stored.weight);
  if (dense == nullptr) tensor.refuse(fmt::format("is {} already", stored.encoding()));
  if (dense->shape()[1] % column_multiple(format) != 0) {
    tensor.refuse(fmt::format("has {} columns, expected a multiple of {} for {}", dense->shape()[1],
                              column_multiple(format), name_of(format)));
  }
  if (tensor.shape == dense->shape() && tensor.name.ends_with(kWeight)) {
    return {tensor.name.substr(0, tensor.name.size() - kWeight.size()), stored};
  }
  if (name_if_stacked.empty()) tensor.refuse("holds more than one projection, and cannot be split");
  return {name_if_stacked, stored};
}

/// Takes those of the routed experts, or of the shared one, from the front of `modules`.
void plan_experts(io::Shards& shards, std::span<const io::ExpertModule>& modules, int count,
                  bool gated, Format format, std::vector<Tied>& work) {
  const io::ExpertModule first = modules.front();
  const int widening = gated ? 2 : 1;
  std::vector<io::StoredMatrix> matrices;
  for (; std::ssize(matrices) < (widening + 1) * count; modules = modules.subspan(1)) {
    std::ranges::move(io::read_module(shards, modules.front().name, modules.front().shape),
                      std::back_inserter(matrices));
  }
  std::string parent = first.name.substr(0, first.name.rfind('.'));
  if (!parent.ends_with(".experts")) parent += ".experts";
  for (int expert = 0; expert < count; ++expert) {
    const auto module = [&](int index, std::string_view name) {
      const std::string single = fmt::format("{}.{}.{}", parent, expert, name);
      return module_of(matrices[index], first.shape.stack ? single : "", format);
    };
    Tied& both = work.emplace_back();
    for (int part = 0; part < widening; ++part) {
      const int index = first.shape.parts == 2 ? 2 * expert + part : part * count + expert;
      both.push_back(module(index, part + 1 < widening ? "gate_proj" : "up_proj"));
    }
    work.push_back({module(widening * count + expert, "down_proj")});
  }
}

/// [modules, N, K]. In float16, NVFP4's global scale would overflow for most trained weights.
Tensor as_float32(const Tied& modules) {
  const Shape& shape = modules[0].values().shape();
  Tensor all = Tensor::empty(DType::kFloat32, {std::ssize(modules), shape[0], shape[1]});
  auto* to = all.data_as<float>();
  for (const Module& module : modules) {
    const Tensor aligned = Tensor::empty(module.values().dtype(), shape);
    const std::int64_t size = aligned.size();
    cpu::copy_elements(aligned.data(), module.values(), 0, size);
    module.stored.values->file->release_pages();
    cpu::with_float_type(aligned.dtype(), [&]<class T>(T /*type*/) {
      const T* const from = aligned.data_as<T>();
      std::int64_t bad = 0;
#pragma omp parallel for reduction(+ : bad)
      for (std::int64_t i = 0; i < size; ++i) {
        to[i] = to_float(from[i]);
        bad += std::isfinite(to[i]) ? 0 : 1;
      }
      if (bad > 0)
        module.stored.values->refuse("holds a NaN or an infinity, expected finite weights");
    });
    to += size;
  }
  return all;
}

/// Sums of squares.
struct Distance {
  double error = 0;
  double weights = 0;

  double relative() const { return error == 0 ? 0 : std::sqrt(error / weights); }
};

Distance distance_between(const Tensor& original, const QuantizedTensor& quantized) {
  const Tensor decoded = quantized.dequantize();
  const float* const before = original.data_as<float>();
  const float* const after = decoded.data_as<float>();
  const std::int64_t size = original.size();
  double error = 0;
  double weights = 0;
#pragma omp parallel for simd reduction(+ : error, weights)
  for (std::int64_t i = 0; i < size; ++i) {
    const double weight = before[i];
    error += (after[i] - weight) * (after[i] - weight);
    weights += weight * weight;
  }
  return {error, weights};
}

std::vector<io::RawTensor> tensors_of(const std::string& module, const QuantizedTensor& quantized) {
  std::vector<io::RawTensor> tensors{{module + ".weight_packed", quantized.codes()},
                                     {module + ".weight_scale", quantized.scales()}};
  if (quantized.format() == Format::kNvfp4) {
    const Tensor divisor = Tensor::empty(DType::kFloat32, {1});
    *divisor.data_as<float>() = 1 / *quantized.global_scale().data_as<float>();
    tensors.emplace_back(module + ".weight_global_scale", divisor);
  }
  return tensors;
}

/// The text of `file` with one more key. Parsing and printing it would lose Python's NaN.
std::string config_with(const fs::path& file, Format format, const std::set<std::string>& ignored) {
  const io::MappedFile mapped(file);
  const std::string_view text = mapped.bytes();
  const bool nvfp4 = format == Format::kNvfp4;
  return fmt::format(R"({0},
  "quantization_config": {{
    "quant_method": "compressed-tensors",
    "format": "{1}-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {{
      "group_0": {{
        "format": "{1}-pack-quantized",
        "targets": ["Linear"],
        "weights": {{
          "num_bits": 4,
          "type": "float",
          "strategy": "{2}",
          "group_size": {3},
          "symmetric": true,
          "dynamic": false,
          "scale_dtype": "torch.{4}"
        }}
      }}
    }},
    "ignore": [
      {5}
    ]
  }}
}}
)",
                     text.substr(0, text.find_last_not_of(" \t\r\n", text.rfind('}') - 1) + 1),
                     name_of(format), nvfp4 ? "tensor_group" : "group", column_multiple(format),
                     nvfp4 ? "float8_e4m3fn" : "uint8", fmt::join(ignored, ",\n      "));
}

/// The tokenizer and the like: all but weights, in whichever form, and what is written anew.
bool is_companion(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename();
  const auto endings = {".safetensors", ".index.json", ".bin", ".pt",
                        ".pth",         ".gguf",       ".h5",  ".msgpack"};
  return entry.is_regular_file() && !name.starts_with('.') && name != "config.json" &&
         std::ranges::none_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

class Quantizer {
 public:
  /// Finds all that could be refused without reading a weight.
  Quantizer(const fs::path& from, Format format)
      : from_(from), format_(format), config_(io::read_config(from)), shards_(from) {
    for (const int layer : config_.moe_layers) {
      const io::StoredLayer stored = io::map_layer(from, layer);
      LayerPlan& plan = plans_.emplace_back(LayerPlan{layer, {}});
      std::span<const io::ExpertModule> left = stored.expert_modules;
      plan_experts(shards_, left, config_.experts, stored.experts.gate.has_value(), format,
                   plan.work);
      if (stored.shared)
        plan_experts(shards_, left, 1, stored.shared->gate.has_value(), format, plan.work);
      for (const Tied& modules : plan.work) {
        for (const Module& module : modules) replaced_.insert(module.stored.values->name);
      }
    }
    const io::Json root = io::Json::read(config_.file);
    for (const io::Json& earlier :
         {root["quantization_config"], root["text_config"]["quantization_config"]}) {
      if (earlier) earlier.refuse("none: the checkpoint must not be quantised yet");
    }
    for (const std::string& name : shards_.names()) {
      const io::StoredTensor& tensor = shards_.peek(name);
      progress_.bytes_in_all += tensor.end - tensor.begin;
      largest_shard_ = std::max<std::uint64_t>(largest_shard_, tensor.file->bytes().size());
    }
  }

  void write(const fs::path& to, const std::function<void(const QuantizeProgress&)>& report) {
    io::CheckpointWriter writer(to, std::min(largest_shard_, kMostShardBytes));
    // A head that is tied to the embedding is a module too, though it has no tensor.
    std::set<std::string> ignored{io::json_string("lm_head")};
    for (const std::string& name : shards_.names()) {
      if (replaced_.contains(name)) continue;
      const io::StoredTensor& tensor = shards_.peek(name);
      if (tensor.shape.rank() == 2 && name.ends_with(kWeight)) {
        ignored.insert(io::json_string(name.substr(0, name.size() - kWeight.size())));
      }
      writer.add(tensor);
      progress_.bytes_read += tensor.end - tensor.begin;
      report(progress_);
    }
    for (const LayerPlan& plan : plans_) write_layer(plan, writer, report);
    for (const fs::directory_entry& entry : fs::directory_iterator(from_)) {
      if (is_companion(entry)) writer.copy_file(entry.path());
    }
    writer.finish(config_with(config_.file, format_, ignored));
  }

 private:
  void write_layer(const LayerPlan& plan, io::CheckpointWriter& writer,
                   const std::function<void(const QuantizeProgress&)>& report) {
    QuantizedLayer result{.layer = plan.layer, .worst = plan.work[0][0].name};
    Distance total;
    for (const Tied& modules : plan.work) {
      const Tensor weights = as_float32(modules);
      const std::int64_t rows = weights.shape()[1];
      const QuantizedTensor all =
          quantize(weights.reshape({std::ssize(modules) * rows, weights.shape()[2]}), format_);
      for (std::int64_t i = 0; i < std::ssize(modules); ++i) {
        const QuantizedTensor own(all.codes().slice(0, i * rows, (i + 1) * rows),
                                  all.scales().slice(0, i * rows, (i + 1) * rows),
                                  all.global_scale(), format_);
        const Distance distance = distance_between(weights[i], own);
        total = {total.error + distance.error, total.weights + distance.weights};
        if (distance.relative() > result.worst_error) {
          result.worst_error = distance.relative();
          result.worst = modules[i].name;
        }
        writer.add(tensors_of(modules[i].name, own));
        progress_.bytes_read += modules[i].values().bytes();
        report(progress_);
      }
    }
    result.error = total.relative();
    report({progress_.bytes_read, progress_.bytes_in_all, result});
  }

  fs::path from_;
  Format format_;
  io::Config config_;
  io::Shards shards_;
  std::vector<LayerPlan> plans_;
  std::set<std::string> replaced_;  ///< The tensors that hold experts.
  std::uint64_t largest_shard_ = 0;
  QuantizeProgress progress_;
};

}  // namespace

void quantize_checkpoint(const fs::path& from, const fs::path& to, Format format,
                         const std::function<void(const QuantizeProgress&)>& report) {
  require(format == Format::kNvfp4 || format == Format::kMxfp4,
          "quantize_checkpoint: format is {}, expected nvfp4 or mxfp4", name_of(format));
  Quantizer(from, format).write(to, report ? report : [](const QuantizeProgress&) {});
}

}  // namespace expertile
