// Filling the "{}" of a message or of a line of CUDA. Other braces are plain text. With fmt, each
// brace of the CUDA would have to be doubled.
#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "expertile/tile/value.hpp"

namespace expertile::tile {

struct Piece {
  explicit(false) Piece(std::string_view text);
  explicit(false) Piece(const std::string& text);
  explicit(false) Piece(const char* text);
  explicit(false) Piece(long long number);
  template <std::integral T>
  explicit(false) Piece(T number) : Piece(static_cast<long long>(number)) {}
  explicit(false) Piece(Scalar scalar);
  explicit(false) Piece(const Type& type);
  explicit(false) Piece(const Shape& shape);
  /// Lists, with commas between their items. Of values, it gives the types.
  explicit(false) Piece(const std::vector<std::string>& items);
  explicit(false) Piece(const Values& values);

  std::string text;
};

std::string fill_in(std::string_view pattern, std::initializer_list<Piece> pieces);

template <class... Pieces>
std::string text(std::string_view pattern, const Pieces&... pieces) {
  return fill_in(pattern, {Piece(pieces)...});
}

}  // namespace expertile::tile
