// libFuzzer's entry to the parsers; EXPERTILE_FUZZ names one. They may throw an Error, and no more.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <string>
#include <string_view>
#include <utility>

#include "expertile/checkpoint.hpp"
#include "expertile/error.hpp"
#include "tile/emitter.hpp"

namespace expertile {
namespace {

namespace fs = std::filesystem;

struct Scratch {
  Scratch() { fs::create_directory(folder); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { fs::remove_all(folder); }

  fs::path write(std::string_view name, std::string_view bytes) const {
    std::ofstream(folder / name, std::ios::binary) << bytes;
    return folder / name;
  }

  fs::path folder = fs::temp_directory_path() / ("expertile-fuzz-" + std::to_string(getpid()));
};

/// Mutation would seldom keep a file's lengths in step. So a header alone gets its length in front,
/// and as many bytes behind as its last number says. Other input is the file itself.
std::string safetensors_of(std::string_view input) {
  constexpr std::size_t kMostData = 1 << 16;
  constexpr char kFiniteInEveryType = 0x38;
  if (!input.starts_with('{')) return std::string(input);
  const std::string_view last = input.substr(input.rfind(',') + 1);
  std::size_t data = 0;
  std::from_chars(last.begin(), last.end(), data);
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{input.size()});
  return std::string(length.begin(), length.end())
      .append(input)
      .append(std::min(data, kMostData), kFiniteInEveryType);
}

void read_safetensors(std::string_view input) {
  const Scratch scratch;
  const fs::path file = scratch.write("a.safetensors", safetensors_of(input));
  for (const std::string& name : tensor_names(file)) read_tensor(file, name);
}

/// The input is a folder's files, with a zero byte after each. An empty one is left out.
void read_checkpoint(std::string_view input) {
  const Scratch scratch;
  for (const std::string_view name :
       {"config.json", "a.safetensors", "model.safetensors.index.json", "hf_quant_config.json"}) {
    const std::string_view text = input.substr(0, input.find('\0'));
    input.remove_prefix(std::min(input.size(), text.size() + 1));
    if (text.empty()) continue;
    scratch.write(name, name.ends_with(".json") ? std::string(text) : safetensors_of(text));
  }
  read_layer(scratch.folder);
}

/// A program that passes the verifier must survive printing, and be fit for the emitter.
void read_tile(std::string_view input) {
  const tile::Program program = tile::from_text(input);
  const std::string printed = tile::to_text(program);
  try {
    if (tile::to_text(tile::from_text(printed)) != printed) std::abort();
  } catch (const Error&) {
    std::abort();
  }
  const auto pattern = input.size() % 2 == 0 ? tile::Pattern::kAny : tile::Pattern::kMultipleOf16;
  tile::emit_kernel(program, std::vector(program.body.arguments.size(), pattern), 4);
}

auto chosen_parser() {
  const std::map<std::string_view, void (*)(std::string_view)> parsers{
      {"safetensors", read_safetensors}, {"checkpoint", read_checkpoint}, {"tile", read_tile}};
  const char* const name = std::getenv("EXPERTILE_FUZZ");
  return parsers.at(name != nullptr ? name : "");
}

/// Replaces a name or a number by another of the text, or by a number at some limit. Unlike most
/// changes of bytes that keeps the syntax, and so reaches the checks behind it.
std::string with_a_word_replaced(std::string text, unsigned seed) {
  constexpr auto kNumbers = std::to_array<std::string_view>(
      {"0", "1", "2", "3", "-1", "64", "1048576", "2147483647", "4294967296", "9223372036854775807",
       "-9223372036854775808"});
  constexpr std::string_view kSeparators = " \n\":,[]{}()%";
  std::minstd_rand random(seed);
  const auto word = [&] {
    const std::size_t place = random() % text.size();
    const std::size_t first = text.find_last_of(kSeparators, place) + 1;
    return std::pair(first, std::min(text.find_first_of(kSeparators, first), text.size()) - first);
  };
  const auto is_number = [&](std::size_t first) {
    return text[first] >= '0' && text[first] <= '9';
  };
  const auto [first, length] = word();
  auto other = word();
  for (int i = 0; i < 8 && is_number(other.first) != is_number(first); ++i) other = word();
  const bool limit = is_number(first) && random() % 2 == 0;
  return text.replace(first, length,
                      limit ? kNumbers.at(random() % kNumbers.size())
                            : std::string_view(text).substr(other.first, other.second));
}

}  // namespace
}  // namespace expertile

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t room);

extern "C" [[gnu::visibility("default")]] std::size_t LLVMFuzzerCustomMutator(char* data,
                                                                              std::size_t size,
                                                                              std::size_t room,
                                                                              unsigned seed) {
  if (size == 0 || seed % 4 == 0) return LLVMFuzzerMutate(data, size, room);
  return expertile::with_a_word_replaced({data, size}, seed).copy(data, room);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const auto parse = expertile::chosen_parser();
  try {
    parse({data, size});
  } catch (const expertile::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is right.
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
