// Typed access to untrusted JSON. Every error names the file and the key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace expertile::io {

/// Limits that bound the time and memory of parsing. The index of a model with a trillion
/// parameters has some 300,000 values in 30 MB.
inline constexpr std::size_t kMaxJsonBytes = 256'000'000;
inline constexpr std::size_t kMaxJsonValues = 4'000'000;
inline constexpr int kMaxJsonDepth = 64;

/// A place in a document, which may be absent. Null counts as absent.
class Json {
 public:
  /// `text` is an object, from `file`. Python's NaN, Infinity and -Infinity become strings.
  static Json parse(std::string_view text, const std::filesystem::path& file);
  static Json read(const std::filesystem::path& file);

  explicit operator bool() const;
  /// Whether it is absent by being null.
  bool is_null() const;
  /// Absent, or a list or object with nothing in it.
  bool empty() const;
  /// Compares with a value written as JSON.
  bool equals(std::string_view json) const;

  /// Every member of an absent object is absent, and so is the one with an empty key.
  Json operator[](std::string_view key) const;
  std::vector<std::pair<std::string, Json>> members() const;
  /// An absent list has no elements.
  std::vector<Json> elements() const;

  bool boolean() const;
  std::int64_t integer(std::int64_t low, std::int64_t high) const;
  float finite_float() const;
  const std::string& string() const;
  std::string_view one_of(std::span<const std::string_view> choices) const;

  /// Throws "<file>: <key> is <value>, expected <expected>".
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const nlohmann::json* nearest,
       std::string missing = {})
      : document_(std::move(document)), nearest_(nearest), missing_(std::move(missing)) {}

  // A place does not hold its whole key, which a long list would repeat for every element.
  std::shared_ptr<const Document> document_;
  const nlohmann::json* nearest_;  ///< The value, or if it is absent the last one on the way to it.
  std::string missing_;            ///< The rest of the way, as ".a.b".
};

/// `text` as a JSON string.
std::string json_string(std::string_view text);

}  // namespace expertile::io
