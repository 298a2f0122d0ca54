#include "io/json.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "io/file.hpp"

namespace expertile::io {
namespace {

namespace fs = std::filesystem;

/// The length of the string, or of Python's word for a float, that `text` starts with; else 1.
std::size_t token_length(std::string_view text) {
  if (text.front() == '"') {
    std::size_t end = 1;
    while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
    return std::min(end + 1, text.size());
  }
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 1;
}

/// Enforces the limits before any tree is built, and quotes the words that are not JSON.
std::string screened(std::string_view text, const fs::path& file) {
  if (text.size() > kMaxJsonBytes) {
    fail_in(file, "the JSON has {} bytes, expected at most {}", text.size(), kMaxJsonBytes);
  }
  std::string strict;
  int depth = 0;
  std::size_t values = 0;
  while (!text.empty()) {
    const std::string_view token = text.substr(0, token_length(text));
    text.remove_prefix(token.size());
    const bool opens = token == "{" || token == "[";
    if (opens && ++depth > kMaxJsonDepth) {
      fail_in(file, "the JSON is nested more than {} deep", kMaxJsonDepth);
    }
    if (token == "}" || token == "]") --depth;
    if ((opens || token == ",") && ++values > kMaxJsonValues) {
      fail_in(file, "the JSON has more than {} values", kMaxJsonValues);
    }
    const bool is_word = token.size() > 1 && token.front() != '"';
    strict += is_word ? json_string(token) : token;
  }
  return strict;
}

/// The parser's message, less its error code and the input that it echoes, which may be binary.
std::string_view reason_of(const nlohmann::json::exception& error) {
  constexpr std::size_t kMaxLength = 200;
  std::string_view reason = error.what();
  reason.remove_prefix(reason.find(' ') + 1);
  return reason.substr(0, std::min(reason.find("; last read"), kMaxLength));
}

std::string excerpt(const nlohmann::json& value) {
  constexpr std::size_t kMaxLength = 100;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

/// Prepends the way from `from` to `to`, as ".a[2].b", if there is one.
bool find_way(const nlohmann::json& from, const nlohmann::json* to, std::string& way) {
  if (&from == to) return true;
  if (!from.is_structured()) return false;
  for (const auto& item : from.items()) {
    if (!find_way(item.value(), to, way)) continue;
    way.insert(0, from.is_object() ? '.' + item.key() : '[' + item.key() + ']');
    return true;
  }
  return false;
}

}  // namespace

struct Json::Document {
  fs::path file;
  nlohmann::json root;
};

Json Json::parse(std::string_view text, const fs::path& file) {
  std::shared_ptr<const Document> document;
  try {
    document = std::make_shared<Document>(file, nlohmann::json::parse(screened(text, file)));
  } catch (const nlohmann::json::exception& error) {
    fail_in(file, "expected JSON in UTF-8: {}", reason_of(error));
  }
  Json root(document, &document->root);
  if (!document->root.is_object()) root.refuse("an object");
  return root;
}

Json Json::read(const fs::path& file) { return parse(MappedFile(file).bytes(), file); }

Json::operator bool() const { return missing_.empty() && !nearest_->is_null(); }

bool Json::is_null() const { return missing_.empty() && nearest_->is_null(); }

bool Json::empty() const { return !*this || nearest_->empty(); }

bool Json::equals(std::string_view json) const {
  return (*this ? *nearest_ : nlohmann::json()) == nlohmann::json::parse(json);
}

Json Json::operator[](std::string_view key) const {
  if (*this && !key.empty()) {
    if (!nearest_->is_object()) refuse("an object");
    const auto found = nearest_->find(key);
    if (found != nearest_->end()) return {document_, &*found};
  }
  return {document_, nearest_, fmt::format("{}.{}", missing_, key)};
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  if (!*this || !nearest_->is_object()) refuse("an object");
  std::vector<std::pair<std::string, Json>> members;
  for (const auto& [key, value] : nearest_->get_ref<const nlohmann::json::object_t&>()) {
    members.emplace_back(key, Json(document_, &value));
  }
  return members;
}

std::vector<Json> Json::elements() const {
  std::vector<Json> elements;
  if (!*this) return elements;
  if (!nearest_->is_array()) refuse("a list");
  for (const nlohmann::json& element : *nearest_) elements.push_back({document_, &element});
  return elements;
}

bool Json::boolean() const {
  if (!*this || !nearest_->is_boolean()) refuse("true or false");
  return nearest_->get<bool>();
}

std::int64_t Json::integer(std::int64_t low, std::int64_t high) const {
  if (*this && nearest_->is_number_integer()) {
    const auto value = nearest_->get<std::int64_t>();
    const bool wrapped = nearest_->is_number_unsigned() && value < 0;
    if (!wrapped && value >= low && value <= high) return value;
  }
  refuse(fmt::format("an integer from {} to {}", low, high));
}

float Json::finite_float() const {
  if (!*this || !nearest_->is_number() ||
      std::abs(nearest_->get<double>()) > std::numeric_limits<float>::max()) {
    refuse("a finite number");
  }
  return nearest_->get<float>();
}

const std::string& Json::string() const {
  if (!*this || !nearest_->is_string()) refuse("a string");
  return nearest_->get_ref<const std::string&>();
}

std::string_view Json::one_of(std::span<const std::string_view> choices) const {
  const auto found =
      *this && nearest_->is_string() ? std::ranges::find(choices, string()) : choices.end();
  if (found == choices.end()) {
    refuse(fmt::format("one that is implemented: \"{}\"", fmt::join(choices, "\", \"")));
  }
  return *found;
}

void Json::refuse(std::string_view expected) const {
  std::string way = missing_;
  find_way(document_->root, nearest_, way);
  if (way.starts_with('.')) way.erase(0, 1);
  fail_in(document_->file, "{} is {}, expected {}", way.empty() ? "the JSON" : way,
          missing_.empty() ? excerpt(*nearest_) : "missing", expected);
}

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false,
                                   nlohmann::json::error_handler_t::replace);
}

}  // namespace expertile::io
