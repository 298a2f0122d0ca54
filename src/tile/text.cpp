#include "tile/text.hpp"

#include "tile/scalar.hpp"

namespace expertile::tile {

Piece::Piece(std::string_view text) : text(text) {}
Piece::Piece(const std::string& text) : Piece(std::string_view(text)) {}
Piece::Piece(const char* text) : text(text) {}
Piece::Piece(long long number) : text(std::to_string(number)) {}
Piece::Piece(Scalar scalar) : text(traits(scalar).name) {}
Piece::Piece(const Type& type) : text(type.str()) {}
Piece::Piece(const Shape& shape) : text(shape.str()) {}

Piece::Piece(const std::vector<std::string>& items) {
  for (const std::string& item : items) text.append(text.empty() ? "" : ", ").append(item);
}

Piece::Piece(const Values& values) {
  for (const Value& value : values)
    text.append(text.empty() ? "" : ", ").append(value.type().str());
}

std::string fill_in(std::string_view pattern, std::initializer_list<Piece> pieces) {
  std::string result;
  for (const Piece& piece : pieces) {
    const std::size_t hole = pattern.find("{}");
    if (hole == std::string_view::npos) break;
    result.append(pattern.substr(0, hole)).append(piece.text);
    pattern.remove_prefix(hole + 2);
  }
  return result.append(pattern);
}

}  // namespace expertile::tile
