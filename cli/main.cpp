// The arguments and exit codes of the `expertile` command.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdio>
#include <map>
#include <new>
#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "expertile/expertile.hpp"

namespace expertile::cli {
namespace {

enum ExitCode : std::uint8_t { kSuccess, kFailure, kBadUsage, kWrongResult };

constexpr std::int64_t kMaxTokens = 1 << 24;
constexpr std::int64_t kMaxWidth = 1 << 17;

/// Decimal alone: CLI11 would take 010 for eight.
std::int64_t parse_integer(const char* option, const std::string& text, std::int64_t low,
                           std::int64_t high) {
  std::int64_t value = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end || value < low || value > high) {
    throw CLI::ValidationError(
        fmt::format("{} is \"{}\", expected an integer from {} to {}", option, text, low, high));
  }
  return value;
}

template <class Target>
CLI::Option* add_integer(CLI::App& app, const char* name, Target& target, std::int64_t low,
                         std::int64_t high, const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    target = parse_integer(name, text, low, high);
  };
  return app.add_option_function<std::string>(name, store, help)->type_name("N");
}

CLI::Option* add_text(CLI::App& app, const char* name, std::optional<std::string>& target,
                      const char* type, const char* help) {
  const auto store = [&target](const std::string& text) { target = text; };
  return app.add_option_function<std::string>(name, store, help)->type_name(type);
}

LayerShape parse_shape(const std::vector<std::string>& numbers) {
  return {.hidden = parse_integer("--shape H", numbers[0], 1, kMaxWidth),
          .width = parse_integer("--shape I", numbers[1], 1, kMaxWidth),
          .experts = static_cast<int>(parse_integer("--shape E", numbers[2], 1, kMaxExperts)),
          .top_k = static_cast<int>(parse_integer("--shape K", numbers[3], 1, kMaxTopK))};
}

Device parse_device(const std::string& text) {
  try {
    return Device::parse(text);
  } catch (const ValueError& error) {
    throw CLI::ValidationError(error.what());
  }
}

DType parse_dtype(const std::string& text) {
  static const std::map<std::string, DType> kTypes{
      {"bfloat16", DType::kBFloat16}, {"bf16", DType::kBFloat16},   {"float16", DType::kFloat16},
      {"fp16", DType::kFloat16},      {"float32", DType::kFloat32}, {"fp32", DType::kFloat32}};
  if (!kTypes.contains(text)) {
    throw CLI::ValidationError(
        fmt::format("--dtype is \"{}\", expected bfloat16, float16 or float32", text));
  }
  return kTypes.at(text);
}

CLI::Option* add_format(CLI::App& app, Options& options, const std::vector<std::string>& choices,
                        const char* help) {
  const auto store = [&options](const std::string& text) { options.format = parse_format(text); };
  return app.add_option_function<std::string>("--format", store, help)
      ->check(CLI::IsMember(choices));
}

void add_layer_options(CLI::App& app, Options& options) {
  CLI::Option* const checkpoint =
      add_text(app, "CHECKPOINT", options.checkpoint, "FOLDER",
               "A Hugging Face checkpoint; without one, the layer is random");
  add_integer(app, "--layer", options.layer, 0, 1 << 16, "Default: the first with experts")
      ->needs(checkpoint);
  app.add_option_function<std::vector<std::string>>(
         "--shape", [&](const auto& numbers) { options.shape = parse_shape(numbers); },
         "Hidden size, expert width, experts and top-k; default: Qwen3-30B's")
      ->type_name("H,I,E,K")
      ->delimiter(',')
      ->expected(4)
      ->excludes(checkpoint);
  add_format(app, options, {"nvfp4", "mxfp4", "int4", "fp8"}, "Of random weights; default: nvfp4")
      ->excludes(checkpoint);
  add_integer(app, "--seed", options.seed, 0, UINT32_MAX, "Of random weights and tokens");
  app.add_option_function<std::string>(
      "--device", [&](const std::string& text) { options.device = parse_device(text); },
      "cpu, cuda or cuda:N; default: a GPU that works, or else the CPU");
  app.add_option_function<std::string>(
      "--dtype", [&](const std::string& text) { options.dtype = parse_dtype(text); },
      "Of the tokens: bfloat16, float16 or, on the CPU, float32");
  app.add_option_function<std::string>(
         "--check",
         [&](const std::string& text) {
           options.rows_to_check =
               text == "all" ? kMaxTokens : parse_integer("--check", text, 0, kMaxTokens);
         },
         "Rows to compare with float64; default: all, where that is quick")
      ->type_name("N|all");
}

void add_run_options(CLI::App& app, Options& options) {
  CLI::Option* const tokens =
      add_integer(app, "--tokens", options.tokens, 1, kMaxTokens,
                  fmt::format("Random tokens; default: {}", options.tokens));
  CLI::Option* const input =
      add_text(app, "--input", options.input, "FILE", "Read tokens [..., H] from safetensors")
          ->excludes(tokens);
  add_text(app, "--tensor", options.input_tensor, "NAME", "Default: the only one, or else x")
      ->needs(input);
  CLI::Option* const output =
      add_text(app, "--output", options.output, "FILE", "Write the result, y, as safetensors");
  app.add_flag("--force", options.force, "Replace the output if it exists")->needs(output);
}

void add_bench_options(CLI::App& app, Options& options) {
  const auto store = [&](const std::vector<std::string>& counts) {
    options.token_counts.clear();
    for (const std::string& count : counts) {
      options.token_counts.push_back(parse_integer("--tokens", count, 1, kMaxTokens));
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--tokens", store, fmt::format("Default: {}", fmt::join(options.token_counts, ",")))
      ->type_name("N,N,...")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_quantize_options(CLI::App& app, Options& options) {
  add_text(app, "IN", options.checkpoint, "FOLDER", "A checkpoint that is not quantised")
      ->required();
  add_text(app, "OUT", options.output, "FOLDER", "It must not exist")->required();
  add_format(app, options, {"nvfp4", "mxfp4"}, "Default: nvfp4");
}

void add_checkpoint_options(CLI::App& app, Options& options) {
  add_text(app, "CHECKPOINT", options.checkpoint, "FOLDER", "A Hugging Face checkpoint")
      ->required();
  add_integer(app, "--layer", options.layer, 0, 1 << 16, "Default: all that have experts");
}

void add_precompile_options(CLI::App& app, Options& options) {
  app.add_option("--arch", options.architectures, "Such as sm_90 for an H100, or sm_80 for an A100")
      ->type_name("SM,SM,...")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->required();
  app.add_option_function<std::string>(
         "--activations",
         [&](const std::string& text) { options.activations = parse_activations(text); },
         "As the layers will be built; default: exact")
      ->check(CLI::IsMember({"exact", "fp8"}));
}

void check_shape(const Options& options) {
  const int multiple = column_multiple(options.format);
  const auto [hidden, width, experts, top_k] = options.shape;
  if (hidden % multiple == 0 && width % multiple == 0 && top_k <= experts) return;
  throw CLI::ValidationError(
      fmt::format("--shape is {},{},{},{}, expected H and I multiples of {}, and K at most E",
                  hidden, width, experts, top_k, multiple));
}

ExitCode dispatch(int argc, char** argv) {
  Options options;
  CLI::App app("Runs Mixture-of-Experts layers from 4-bit weights.", "expertile");
  app.set_version_flag("--version", std::string(version()));
  app.require_subcommand(0, 1);
  CLI::App& run_app = *app.add_subcommand("run", "Run a layer: its time, floor, load and error");
  CLI::App& bench_app = *app.add_subcommand("bench", "Time a layer at several token counts");
  CLI::App& info_app = *app.add_subcommand("info", "Say which back ends work here, or why not");
  CLI::App& quantize_app =
      *app.add_subcommand("quantize", "Round a checkpoint's experts to four bits");
  CLI::App& inspect_app =
      *app.add_subcommand("inspect", "List a checkpoint's layers, and anything suspect");
  CLI::App& precompile_app =
      *app.add_subcommand("precompile", "Fill the kernel cache; needs no GPU");
  add_quantize_options(quantize_app, options);
  add_checkpoint_options(inspect_app, options);
  add_checkpoint_options(precompile_app, options);
  add_precompile_options(precompile_app, options);
  add_layer_options(run_app, options);
  add_run_options(run_app, options);
  add_layer_options(bench_app, options);
  add_bench_options(bench_app, options);
  for (CLI::App* command : {&run_app, &bench_app, &info_app, &quantize_app, &inspect_app}) {
    command->add_flag("--json", options.json, "Print JSON");
  }
  try {
    app.parse(argc, argv);
    check_shape(options);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadUsage;
  }

  if (run_app) return run(options) ? kSuccess : kWrongResult;
  if (bench_app) return bench(options) ? kSuccess : kWrongResult;
  if (inspect_app) return inspect(options) ? kSuccess : kFailure;
  if (info_app) info(options);
  if (quantize_app) quantize(options);
  if (precompile_app) precompile(options);
  if (!app.get_subcommands().empty()) return kSuccess;
  std::fputs(app.help().c_str(), stderr);
  return kBadUsage;
}

ExitCode report_failure(const char* message) {
  std::fprintf(stderr, "expertile: %s\n", message);
  return kFailure;
}

}  // namespace
}  // namespace expertile::cli

int main(int argc, char** argv) {
  using expertile::cli::report_failure;
  try {
    const int code = expertile::cli::dispatch(argc, argv);
    const bool lost = std::fflush(stdout) != 0 || std::ferror(stdout) != 0;
    return lost ? report_failure("the standard output could not be written") : code;
  } catch (const std::bad_alloc&) {
    return report_failure("out of host memory");
  } catch (const std::exception& error) {
    return report_failure(error.what());
  }
}
