// Checkpoints written by hand, to damage them at will. tests/python has those that other libraries
// write.
#include "expertile/checkpoint.hpp"

#include <fmt/format.h>

#include <cmath>
#include <iterator>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "io/files.hpp"
#include "reference/reference.hpp"
#include "support/tensors.hpp"

namespace expertile {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using test::filled;
using testing::Each;

constexpr int kExperts = 4;
constexpr std::int64_t kHidden = 32;
constexpr std::int64_t kWidth = 16;
constexpr const char* kFile = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr double kCodesOfThree = 0x55;
constexpr double kScaleOfTwo = 0x40;

std::string in_block(std::string_view name) { return fmt::format("model.layers.1.mlp.{}", name); }

/// A Qwen3 model whose layer 1 has experts in ModelOpt's NVFP4, with every weight 3 * 2 * 0.25.
class CheckpointTest : public test::FolderTest {
 protected:
  CheckpointTest() {
    tensors[in_block("gate.weight")] = test::normal(DType::kBFloat16, {kExperts, kHidden}, 1);
    for (int expert = 0; expert < kExperts; ++expert) {
      add_nvfp4(fmt::format("experts.{}.gate_proj", expert), kWidth, kHidden);
      add_nvfp4(fmt::format("experts.{}.up_proj", expert), kWidth, kHidden);
      add_nvfp4(fmt::format("experts.{}.down_proj", expert), kHidden, kWidth);
    }
  }

  void add_nvfp4(const std::string& module, std::int64_t rows, std::int64_t columns) {
    tensors[in_block(module + ".weight")] =
        filled(DType::kUInt8, {rows, columns / 2}, kCodesOfThree);
    tensors[in_block(module + ".weight_scale")] =
        filled(DType::kFloat8E4M3, {rows, columns / 16}, kScaleOfTwo);
    tensors[in_block(module + ".weight_scale_2")] = filled(DType::kFloat32, {}, 0.25);
  }

  void use_compressed_tensors_names(const std::string& module, double global_scale = 4) {
    tensors[in_block(module + ".weight_packed")] = tensors.at(in_block(module + ".weight"));
    tensors[in_block(module + ".weight_global_scale")] = filled(DType::kFloat32, {1}, global_scale);
    tensors.erase(in_block(module + ".weight"));
    tensors.erase(in_block(module + ".weight_scale_2"));
  }

  void save() const {
    write("config.json", config.dump());
    write_tensors(folder / kFile, tensors);
  }

  /// Deals the tensors out to two shards, so that a weight and its scales are apart.
  json save_sharded() const {
    write("config.json", config.dump());
    std::map<std::string, std::map<std::string, Tensor>> shards;
    json index;
    for (int i = 0; const auto& [name, tensor] : tensors) {
      const std::string shard = i++ % 2 == 0 ? "a.safetensors" : "b.safetensors";
      shards[shard][name] = tensor;
      index["weight_map"][name] = shard;
    }
    for (const auto& [shard, content] : shards) write_tensors(folder / shard, content);
    write(kIndex, index.dump());
    return index;
  }

  void expect_loads(const fs::path& from) const {
    const LayerWeights layer = read_layer(from);
    if (!layer.experts.gate) FAIL() << "expected gated experts";
    for (const Projection* weights :
         {&*layer.experts.gate, &layer.experts.up, &layer.experts.down}) {
      for (int expert = 0; expert < kExperts; ++expert) {
        EXPECT_THAT(reference::values(*weights, expert), Each(1.5));
      }
    }
    EXPECT_EQ(layer.routing, (Routing{.top_k = 2, .renormalize = true}));
  }

  void expect_refused(std::initializer_list<std::string> parts) const {
    test::expect_refusal([&] { read_layer(folder); }, parts);
  }

  /// With one tensor changed or added.
  void expect_tensor_refused(std::string_view name, const Tensor& tensor, const std::string& why) {
    const auto before = tensors;
    tensors[in_block(name)] = tensor;
    save();
    expect_refused(
        {fmt::format("{}: tensor {} {}", (folder / kFile).string(), in_block(name), why)});
    tensors = before;
  }

  void expect_config_refused(const json& changes, const std::string& why) {
    json changed = config;
    changed.update(changes);
    write("config.json", changed.dump());
    expect_refused({"config.json: " + why});
  }

  json config{{"model_type", "qwen3_moe"},       {"num_hidden_layers", 2},
              {"mlp_only_layers", {0}},          {"hidden_size", kHidden},
              {"moe_intermediate_size", kWidth}, {"num_experts", kExperts},
              {"num_experts_per_tok", 2},        {"norm_topk_prob", true}};
  std::map<std::string, Tensor> tensors;
};

TEST_F(CheckpointTest, OneDialectMultipliesAndTheOtherDivides) {
  use_compressed_tensors_names("experts.2.up_proj");
  save();
  expect_loads(folder);
}

TEST_F(CheckpointTest, EachMatrixKeepsItsOwnGlobalScale) {
  tensors[in_block("experts.1.up_proj.weight_scale_2")] = filled(DType::kBFloat16, {1}, 2);
  save();
  const ExpertWeights experts = read_layer(folder).experts;
  if (!experts.gate) FAIL() << "expected gated experts";
  EXPECT_THAT(reference::values(experts.up, 1), Each(12));
  EXPECT_THAT(reference::values(*experts.gate, 1), Each(1.5));
  EXPECT_THAT(reference::values(experts.up, 2), Each(1.5));
}

TEST_F(CheckpointTest, ActivationScalesPlayNoPart) {
  tensors[in_block("experts.0.up_proj.input_scale")] = filled(DType::kFloat32, {}, std::nan(""));
  tensors[in_block("experts.1.up_proj.input_global_scale")] = filled(DType::kFloat32, {1}, 0);
  save();
  expect_loads(folder);
}

TEST_F(CheckpointTest, DecodesAQuantisedRouter) {
  add_nvfp4("gate", kExperts, kHidden);
  save();
  const Tensor router = read_layer(folder).router_weight;
  EXPECT_EQ(router.shape(), (Shape{kExperts, kHidden}));
  EXPECT_THAT(reference::values(router), Each(1.5));
}

TEST_F(CheckpointTest, RunsAlikeFromAFileInWhichNothingIsAligned) {
  for (int expert = 0; expert < kExperts; ++expert) {
    const std::string down = in_block(fmt::format("experts.{}.down_proj.weight", expert));
    tensors[down] = test::normal(DType::kBFloat16, {kHidden, kWidth}, expert);
    tensors.erase(down + "_scale");
    tensors.erase(down + "_scale_2");
  }
  const auto run = [&] {
    const MoE layer = MoE::from_checkpoint(folder, 1, {.device = Device::cpu()});
    const Tensor x = test::normal(DType::kBFloat16, {5, kHidden}, 2);
    Tensor y = Tensor::empty(x.dtype(), x.shape());
    std::vector<std::byte> workspace(layer.workspace_size(5));
    layer(x, y, {workspace.data(), workspace.size()});
    EXPECT_LT(reference::max_row_error(y, reference::layer(read_layer(folder), x)), 8e-3);
    return y;
  };
  save();
  const Tensor aligned = run();

  std::ifstream file(folder / kFile, std::ios::binary);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  ++bytes[0];  // The header's length is a multiple of 8, so this carries nothing.
  write(kFile, bytes.insert(9, 1, ' '));
  EXPECT_TRUE(test::same_bits(run(), aligned));
}

TEST_F(CheckpointTest, NamesWhicheverTensorIsMissing) {
  use_compressed_tensors_names("experts.0.up_proj");
  for (const auto all = tensors; const auto& [name, tensor] : all) {
    tensors = all;
    tensors.erase(name);
    save();
    expect_refused({fmt::format("{}: tensor {} is missing", kFile, name)});
  }
}

TEST_F(CheckpointTest, NamesAMisshapenTensor) {
  expect_tensor_refused("gate.weight", filled(DType::kBFloat16, {kHidden, kExperts}, 1),
                        "has shape [32, 4], expected [4, 32]");
  expect_tensor_refused("experts.3.up_proj.weight", filled(DType::kUInt8, {kWidth, kHidden}, 1),
                        "has shape [16, 32], expected [16, 16]");
  expect_tensor_refused("experts.3.up_proj.weight_scale", filled(DType::kFloat8E4M3, {32}, 1),
                        "has shape [32], expected [16, 2]");
  expect_tensor_refused("experts.3.up_proj.weight_scale_2", filled(DType::kFloat32, {2}, 1),
                        "has shape [2], expected [1]");
  expect_tensor_refused("experts.3.up_proj.weight_scale", filled(DType::kUInt8, {kWidth, 1}, 1),
                        "is U8, expected F8_E4M3");
  expect_tensor_refused("gate.weight", filled(DType::kInt32, {kExperts, kHidden}, 1),
                        "is I32, expected BF16 or F16 or F32");
}

TEST_F(CheckpointTest, NamesAScaleThatIsNotFinite) {
  const auto global = [](double value) { return filled(DType::kFloat32, {}, value); };
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  expect_tensor_refused("experts.2.up_proj.weight_scale_2", global(kInfinity), "holds inf");
  expect_tensor_refused("experts.2.up_proj.weight_scale_2", global(std::nan("")), "holds nan");
  for (const int nan : {0x7F, 0xFF}) {
    const Tensor scales = filled(DType::kFloat8E4M3, {kWidth, 2}, kScaleOfTwo);
    scales.data_as<std::uint8_t>()[scales.size() - 1] = nan;
    expect_tensor_refused("experts.2.up_proj.weight_scale", scales, "holds NaN in 1 of its 32");
  }
  use_compressed_tensors_names("experts.2.up_proj");
  expect_tensor_refused("experts.2.up_proj.weight_global_scale", global(kInfinity), "holds inf");
  expect_tensor_refused("experts.2.up_proj.weight_global_scale", global(0), "holds 0");
}

TEST_F(CheckpointTest, NeverIgnoresATensorOfTheLayer) {
  for (const char* name :
       {"gate.e_score_correction_bias", "experts.0.down_proj.bias", "experts.4.up_proj.weight",
        "experts.0.down_proj.pre_quant_scale", "shared_expert.up_proj.weight"}) {
    expect_tensor_refused(name, filled(DType::kFloat32, {4}, 1), "is not implemented");
  }
}

TEST_F(CheckpointTest, NamesWhatItDoesNotImplement) {
  expect_config_refused({{"model_type", "jamba"}}, R"(model_type is "jamba")");
  expect_config_refused({{"model_type", nullptr}}, "model_type is null");
  expect_config_refused({{"swiglu_limit", 7}}, "swiglu_limit is 7");
  const auto expect_quantization_refused = [&](const json& quantization, const std::string& why) {
    expect_config_refused({{"quantization_config", quantization}}, "quantization_config." + why);
  };
  expect_quantization_refused({{"quant_method", "gptq"}}, R"(quant_method is "gptq")");
  expect_quantization_refused({{"quant_method", "modelopt"}, {"quant_algo", "NVFP4_AWQ"}},
                              R"(quant_algo is "NVFP4_AWQ")");
  expect_quantization_refused({{"quant_method", "compressed-tensors"}, {"format", "int-quantized"}},
                              R"(format is "int-quantized")");
  expect_quantization_refused(
      {{"quant_method", "compressed-tensors"}, {"transform_config", {{"config_groups", 1}}}},
      "transform_config is");
  expect_quantization_refused({{"quant_method", "fp8"}, {"weight_block_size", {1, 32}}},
                              "weight_block_size is");

  save();
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": "INT8"}})");
  expect_refused({R"(hf_quant_config.json: quantization.quant_algo is "INT8")"});
}

TEST_F(CheckpointTest, NamesAWrongNumber) {
  expect_config_refused({{"num_experts", 1025}}, "num_experts is 1025");
  expect_config_refused({{"num_experts_per_tok", 5}}, "num_experts_per_tok is 5");
  expect_config_refused({{"hidden_size", 0}}, "hidden_size is 0");
  expect_config_refused({{"decoder_sparse_step", 0}}, "decoder_sparse_step is 0");
  expect_config_refused({{"mlp_only_layers", {0, 1}}}, "all 2 layers are dense");

  config.update({{"model_type", "deepseek_v2"}, {"norm_topk_prob", false}});
  expect_config_refused({{"norm_topk_prob", true}}, "norm_topk_prob is true");
  expect_config_refused({{"scoring_func", "sigmoid"}}, R"(scoring_func is "sigmoid")");
  expect_config_refused({{"topk_method", "noaux_tc"}}, R"(topk_method is "noaux_tc")");
  config["topk_method"] = "group_limited_greedy";
  expect_config_refused({{"n_group", 3}, {"topk_group", 1}}, "n_group is 3, expected a divisor");
  expect_config_refused({{"n_group", 4}, {"topk_group", 1}}, "num_experts_per_tok is 2");
}

TEST_F(CheckpointTest, RefusesALayerWithoutExperts) {
  save();
  EXPECT_THAT(moe_layers(folder), testing::ElementsAre(1));
  test::expect_refusal([&] { read_layer(folder, 0); }, {"layer 0 is dense", "first is layer 1"});
  test::expect_refusal([&] { read_layer(folder, 2); }, {"layer is 2, expected 0 to 1"});
  test::expect_refusal([&] { read_layer(folder, -1); }, {"layer is -1"});
}

TEST_F(CheckpointTest, FindsALanguageModelInsideALargerOne) {
  config = {{"model_type", "internvl"}, {"hidden_size", 7}, {"text_config", config}};
  for (const auto all = std::exchange(tensors, {}); const auto& [name, tensor] : all) {
    tensors["language_model." + name] = tensor;
  }
  save();
  expect_loads(folder);
}

TEST_F(CheckpointTest, NeedsOnlyTheShardsOfItsLayer) {
  json index = save_sharded();
  index["weight_map"]["model.layers.10.mlp.gate.weight"] = "absent.safetensors";
  write(kIndex, index.dump());
  expect_loads(folder);

  fs::remove(folder / "b.safetensors");
  expect_refused({"b.safetensors: the shard is missing", "puts tensor model.layers.1."});
}

TEST_F(CheckpointTest, NamesAShardThatLacksWhatTheIndexPromises) {
  json index = save_sharded();
  json& shard = index["weight_map"][in_block("gate.weight")];
  shard = shard == "a.safetensors" ? "b.safetensors" : "a.safetensors";
  write(kIndex, index.dump());
  expect_refused(
      {shard.get<std::string>() + ": tensor " + in_block("gate.weight") + " is missing"});
}

TEST_F(CheckpointTest, AnIndexCannotLeaveItsFolder) {
  json index = save_sharded();
  const std::string up_and_back = "../" + folder.filename().string() + "/a.safetensors";
  for (const std::string& name : {up_and_back, (folder / "a.safetensors").string(), std::string(),
                                  std::string("a.safetensors\0x", 15)}) {
    index["weight_map"]["lm_head.weight"] = name;
    write(kIndex, index.dump());
    expect_refused({kIndex, "expected a file inside the checkpoint's folder"});
  }
}

TEST_F(CheckpointTest, DoesWithoutAnIndex) {
  save_sharded();
  fs::remove(folder / kIndex);
  write("._a.safetensors", "what macOS leaves beside a copy");
  expect_loads(folder);
  fs::copy_file(folder / "a.safetensors", folder / "c.safetensors");
  expect_refused({"c.safetensors: tensor", "is in a.safetensors too"});
}

TEST_F(CheckpointTest, PrefersOneFileToAStaleIndex) {
  write(kIndex, R"({"weight_map": {"a": "gone.safetensors"}})");
  save();
  expect_loads(folder);
}

TEST_F(CheckpointTest, ReadsAHubCacheOfLinks) {
  save_sharded();
  const fs::path snapshot = folder / "snapshots" / "0123";
  fs::create_directories(snapshot);
  fs::create_directory(folder / "blobs");
  for (int blob = 0; const char* name : {"config.json", kIndex, "a.safetensors", "b.safetensors"}) {
    const fs::path stored = fs::path("blobs") / std::to_string(blob++);
    fs::rename(folder / name, folder / stored);
    fs::create_symlink("../.." / stored, snapshot / name);
  }
  expect_loads(snapshot);
  expect_refused({"a Hugging Face cache, expected one of the folders in its snapshots/"});
}

TEST_F(CheckpointTest, SaysWhatIsNotACheckpoint) {
  test::expect_refusal([&] { read_layer(folder / "Qwen" / "Qwen3"); }, {"no such folder"});
  expect_refused({"config.json: the file is missing"});
  const fs::path file = write("config.json", config.dump());
  test::expect_refusal([&] { read_layer(file); }, {"expected the folder"});
  write("pytorch_model.bin", "a pickle");
  expect_refused({"there is no model.safetensors"});
}

}  // namespace
}  // namespace expertile
