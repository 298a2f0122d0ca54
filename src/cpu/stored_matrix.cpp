#include "cpu/stored_matrix.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/nvfp4_square.hpp"
#include "cpu/strided.hpp"
#include "cpu/transpose.hpp"
#include "numeric/nvfp4.hpp"
#include "ops/views.hpp"

namespace expertile::cpu {
namespace {

using ops::Encoding;

constexpr int kCodeBytes = kBlockColumns / 2;

template <class Entry, class Make>
constexpr std::array<Entry, 256> table_of_bytes(Make make) {
  std::array<Entry, 256> table{};
  for (unsigned byte = 0; byte < table.size(); ++byte) table[byte] = make(byte);
  return table;
}

constexpr auto kE4m3Values = table_of_bytes<float>(nvfp4::scale_value);

constexpr auto code_pairs(Encoding encoding) {
  return table_of_bytes<std::array<float, 2>>([encoding](int pair) {
    return std::array{nibble_value(encoding, pair % 16), nibble_value(encoding, pair / 16)};
  });
}
constexpr auto kE2m1Pairs = code_pairs(Encoding::kNvfp4);
constexpr auto kInt4Pairs = code_pairs(Encoding::kInt4);

/// Eight bytes that lie `step` apart.
std::uint64_t load_codes(const std::byte* first, std::int64_t step) {
  std::uint64_t codes = 0;
  if (step == 1) {
    std::memcpy(&codes, first, sizeof(codes));
    return codes;
  }
  for (int i = 0; i < kCodeBytes; ++i)
    codes |= static_cast<std::uint64_t>(first[i * step]) << 8 * i;
  return codes;
}

/// Among eight of e4m3.
bool has_nan_code(std::uint64_t codes) {
  constexpr std::uint64_t kEachByte = 0x0101010101010101;
  return (((codes & 0x7F * kEachByte) + kEachByte) & 0x80 * kEachByte) != 0;
}

void store_low_bytes(std::byte* to, std::uint32_t bits, int count) {
  for (int i = 0; i < count; ++i) to[i] = static_cast<std::byte>(bits >> 8 * i);
}

/// Writes row `slot` of a block: one `Unit` of `codes` to each of its lines.
template <class Unit, class Codes>
void deal_to_lines(const Codes& codes, std::byte* block, const PanelLayout& layout, int slot) {
  for (const Unit unit : bit_cast<std::array<Unit, sizeof(Codes) / sizeof(Unit)>>(codes)) {
    std::memcpy(block + slot * sizeof(Unit), &unit, sizeof(Unit));
    block += layout.rows * sizeof(Unit);
  }
}

}  // namespace

/// In either layout, four neighbouring scales are evenly spaced.
struct StoredMatrix::ScaleRow {
  const std::uint8_t* data;
  const StridedLayout* layout;  ///< Only if indices are not offsets already.
  std::int64_t first;
  std::int64_t step;
  std::int64_t quad_step;

  std::int64_t offset_of(std::int64_t block) const {
    const std::int64_t index = first + (block >> 2) * quad_step + (block & 3) * step;
    return layout == nullptr ? index : layout->offset_of(index);
  }
  /// Of scales that are bytes.
  std::uint8_t operator[](std::int64_t block) const { return data[offset_of(block)]; }
  std::uint32_t bits(Encoding encoding, std::int64_t block) const {
    return load_scale(encoding, data, offset_of(block));
  }

  bool has_contiguous_quads() const { return layout == nullptr && step == 1; }
  /// `block` is a multiple of four.
  const std::uint8_t* quad(std::int64_t block) const {
    return data + first + (block >> 2) * quad_step;
  }
};

StoredMatrix::StoredMatrix(Encoding encoding, const Tensor& values, std::int64_t index)
    : encoding_(encoding),
      rows_(values.shape()[-2]),
      columns_(values.shape()[-1] * columns_per_element(encoding)) {
  const auto size = static_cast<std::int64_t>(size_of(values.dtype()));
  values_ = values.data_as<std::byte>() + index * values.strides()[0] * size;
  row_step_ = values.strides()[-2] * size;
  element_step_ = values.strides()[-1] * size;
}

StoredMatrix::StoredMatrix(Encoding encoding, const ops::Matrix& matrix)
    : StoredMatrix(encoding, matrix.values, 0) {
  if (is_quantized(encoding)) set_scales(matrix.scales, matrix.scale_layout, 0);
  global_scale_ = matrix.global_scale;
}

StoredMatrix::StoredMatrix(const Tensor& dense, std::int64_t index)
    : StoredMatrix(ops::dense_encoding(dense.dtype()), dense, index) {}

StoredMatrix::StoredMatrix(const QuantizedTensor& quantized, std::int64_t index)
    : StoredMatrix(ops::encoding_of(quantized), quantized.codes(), index) {
  set_scales(quantized.scales(), quantized.scale_layout(), index);
  global_scale_ = ops::strided(quantized.global_scale()).at<float>(index);
}

void StoredMatrix::set_scales(const Tensor& scales, ScaleLayout layout, std::int64_t index) {
  scales_ = ops::strided(scales);
  swizzled_ = layout == ScaleLayout::kSwizzled;
  scale_columns_ = columns_per_scale(encoding_, columns_, swizzled_ ? 0 : scales.shape()[-1]);
  if (swizzled_) {
    first_scale_ = index * nvfp4::swizzled_size(rows_, columns_ / scale_columns_);
  } else {
    first_scale_ = index * scales.strides()[0];
    scale_row_step_ = scales.strides()[-2];
    scale_step_ = scales.strides()[-1];
  }
}

int StoredMatrix::rows_in(const Region& region) const {
  return static_cast<int>(std::clamp<std::int64_t>(rows_ - region.first_row, 0, region.rows));
}

StoredMatrix::ScaleRow StoredMatrix::scale_row(std::int64_t row) const {
  const auto* const data = static_cast<const std::uint8_t*>(scales_.data);
  if (!swizzled_) {
    return {data, nullptr, first_scale_ + row / scale_block(encoding_).rows * scale_row_step_,
            scale_step_, 4 * scale_step_};
  }
  const bool contiguous = scales_.layout.rank == 1 && scales_.layout.strides[0] == 1;
  return {data, contiguous ? nullptr : &scales_.layout,
          first_scale_ + nvfp4::swizzled_index(row, 0, columns_ / scale_columns_), 1,
          nvfp4::kSwizzleRows * nvfp4::kSwizzleColumns};
}

std::uint32_t StoredMatrix::pack(const Region& region, const PanelRows& to) const {
  if (encoding_ == Encoding::kNvfp4) return pack_nvfp4(region, to);
  if (is_quantized(encoding_)) return pack_groups(region, to);
  if (encoding_ == Encoding::kBFloat16) pack_dense<std::uint16_t, std::uint32_t>(region, to);
  if (encoding_ == Encoding::kFloat16) pack_dense<std::uint16_t, std::uint16_t>(region, to);
  if (encoding_ == Encoding::kFloat32) pack_dense<std::uint32_t, std::uint32_t>(region, to);
  return 0;
}

std::uint32_t StoredMatrix::pack_nvfp4(const Region& region, const PanelRows& to) const {
  static_assert(kPanelStrips * kMaxLanes <= 32);
  constexpr int kSide = Nvfp4Square::kSide;
  const int panel_rows = to.panel_rows;
  const std::int64_t square_bytes = PanelLayout{Encoding::kNvfp4, panel_rows}.bytes(kSide);
  const std::int64_t end = region.first_block + region.blocks;
  std::uint32_t nan_rows = 0;
  for (int first = 0; first < region.rows; first += kSide) {
    const int real_rows = std::clamp(rows_in(region) - first, 0, kSide);
    const int slot = to.first_row + first;
    const std::byte* codes[kSide] = {};
    ScaleRow scales[kSide] = {};
    for (int i = 0; i < real_rows; ++i) {
      codes[i] = address(region.first_row + first + i, 0);
      scales[i] = scale_row(region.first_row + first + i);
    }

    Nvfp4Square::Words is_nan{};
    std::byte* target = to.panel;
    std::int64_t block = region.first_block;
    if (real_rows == kSide && element_step_ == 1 && scales[0].has_contiguous_quads()) {
      const std::int64_t next_rows = kSide * row_step_;
      for (; block + kSide <= end; block += kSide, target += square_bytes) {
        Nvfp4Square square;
#pragma GCC unroll 4
        for (int i = 0; i < kSide; ++i) {
          __builtin_prefetch(codes[i] + block * kCodeBytes + next_rows);
          std::memcpy(square.codes[i], codes[i] + block * kCodeBytes, sizeof(square.codes[i]));
          std::memcpy(&square.scales[i], scales[i].quad(block), kSide);
        }
        is_nan |= square.pack(kSide, kSide, target, panel_rows, slot);
      }
    }
    for (; block < end; block += kSide, target += square_bytes) {
      const auto blocks = static_cast<int>(std::min<std::int64_t>(kSide, end - block));
      Nvfp4Square square{};
      for (int i = 0; i < real_rows; ++i) {
        for (int j = 0; j < blocks; ++j) {
          square.codes[i][j] =
              load_codes(codes[i] + (block + j) * kCodeBytes * element_step_, element_step_);
          square.scales[i] |= std::uint32_t{scales[i][block + j]} << 8 * j;
        }
      }
      is_nan |= square.pack(std::min(kSide, region.rows - first), blocks, target, panel_rows, slot);
    }
    for (int i = 0; i < real_rows; ++i) nan_rows |= std::uint32_t{is_nan[i] != 0} << (first + i);
  }
  return nan_rows;
}

std::uint32_t StoredMatrix::pack_groups(const Region& region, const PanelRows& to) const {
  const PanelLayout layout{{encoding_, to.group}, to.panel_rows};
  const bool fp8 = encoding_ == Encoding::kFp8;
  const int block_elements = kBlockColumns / columns_per_element(encoding_);
  const int scale_bytes = scale_block(encoding_).scale_bytes;
  const int strip_rows = to.panel_rows / kPanelStrips;
  const int real_rows = rows_in(region);
  std::uint32_t bad_rows = 0;
  for (int i = 0; i < region.rows; ++i) {
    const int slot = to.first_row + i;
    const std::int64_t row = region.first_row + i;
    const bool real = i < real_rows;
    const ScaleRow scales = real ? scale_row(row) : ScaleRow{};
    bool finite = true;
    std::byte* line = to.panel;
    for (std::int64_t done = 0; done < region.blocks;) {
      const std::int64_t column = (region.first_block + done) * kBlockColumns;
      std::uint32_t scale = real ? scales.bits(encoding_, column / scale_columns_) : 0;
      if (fp8) scale = bit_cast<std::uint32_t>(bit_cast<float>(scale) * kFp8Gain);
      finite &= is_finite(scale_value(encoding_, scale));
      if (!fp8 || slot % strip_rows == 0) {
        store_low_bytes(line + (fp8 ? slot / strip_rows : slot) * scale_bytes, scale, scale_bytes);
      }
      line += layout.scale_bytes();

      const std::int64_t end = std::min(region.blocks, done + layout.group_blocks());
      for (; done < end; ++done, line += layout.block_bytes()) {
        const std::int64_t first = (region.first_block + done) * block_elements;
        const auto codes = [&](int element) {
          return real ? load_codes(address(row, first + element), element_step_) : 0;
        };
        if (fp8) {
          finite &= !has_nan_code(codes(0)) && !has_nan_code(codes(kCodeBytes));
          deal_to_lines<std::uint16_t>(std::array{codes(0), codes(kCodeBytes)}, line, layout, slot);
        } else {
          const auto [low, high] = bit_cast<std::array<std::uint32_t, 2>>(codes(0));
          deal_to_lines<std::uint32_t>(std::array{reorder_codes(low), reorder_codes(high)}, line,
                                       layout, slot);
        }
      }
    }
    bad_rows |= std::uint32_t{!finite} << i;
  }
  return bad_rows;
}

template <class Element, class Unit>
void StoredMatrix::pack_dense(const Region& region, const PanelRows& to) const {
  constexpr int kSide = Square<Unit>::kSide;
  constexpr int kPerUnit = sizeof(Unit) == sizeof(Element) ? 1 : 2;
  const std::int64_t line_bytes = to.panel_rows * sizeof(Unit);
  const std::int64_t first_column = region.first_block * kBlockColumns;
  const std::int64_t width = region.blocks * kBlockColumns;
  const std::int64_t columns = std::min(width, columns_ - first_column);
  const int rows = rows_in(region);
  const auto source = [&](int row, std::int64_t column) {
    return address(region.first_row + row, first_column + column);
  };
  const auto target = [&](int row, std::int64_t column) {
    return to.panel + column / kPerUnit * line_bytes + (to.first_row + row) * sizeof(Unit) +
           column % kPerUnit * sizeof(Element);
  };

  std::int64_t column = 0;
  if (element_step_ == sizeof(Element) && rows == region.rows && rows % kSide == 0) {
    column = columns - columns % (kSide * kPerUnit);
    for (int row = 0; row < rows; row += kSide) {
      const std::int64_t row_step = row_step_;
      const std::byte* from = source(row, 0);
      std::byte* line = target(row, 0);
      for (std::int64_t left = column; left > 0; left -= kSide * kPerUnit) {
        Square<Unit>::transpose(line, line_bytes, from, row_step);
        from += kSide * sizeof(Unit);
        line += kSide * line_bytes;
      }
    }
  }
  constexpr std::array<std::byte, sizeof(Element)> kZero{};
  for (; column < width; ++column) {
    const int real = column < columns ? rows : 0;
    if (real > 0) {
      copy_spaced(target(0, column), sizeof(Unit), source(0, column), row_step_, sizeof(Element),
                  real);
    }
    copy_spaced(target(real, column), sizeof(Unit), kZero.data(), 0, sizeof(Element),
                region.rows - real);
  }
}

void StoredMatrix::decode(std::int64_t row, std::int64_t first_block, std::int64_t blocks,
                          float* to) const {
  const ScaleRow scales = scale_row(row);
  const auto& pairs = is_int4(encoding_) ? kInt4Pairs : kE2m1Pairs;
  for (std::int64_t block = first_block; block < first_block + blocks; ++block) {
    const float scale = encoding_ == Encoding::kNvfp4
                            ? kE4m3Values[scales[block]]
                            : scale_value(encoding_, scales.bits(encoding_, block * kBlockColumns /
                                                                                scale_columns_));
    if (encoding_ == Encoding::kFp8) {
      for (int i = 0; i < kBlockColumns; ++i) {
        *to++ = kE4m3Values[static_cast<std::uint8_t>(*address(row, block * kBlockColumns + i))] *
                scale;
      }
      continue;
    }
    const std::uint64_t codes = load_codes(address(row, block * kCodeBytes), element_step_);
    for (int i = 0; i < kCodeBytes; ++i, to += 2) {
      const auto [even, odd] = pairs[codes >> 8 * i & 255];
      to[0] = even * scale;
      to[1] = odd * scale;
    }
  }
}

void StoredMatrix::read(const Region& region, const Kernels& kernels, DType type, std::byte* to,
                        std::int64_t stride) const {
  constexpr std::int64_t kPiece = 1024;
  const bool dense = !is_quantized(encoding_);
  const DType stored_type = dense ? ops::dense_type(encoding_) : DType::kFloat32;
  const auto stored_size = static_cast<std::int64_t>(size_of(stored_type));
  const auto size = static_cast<std::int64_t>(size_of(type));
  const std::int64_t first = region.first_block * kBlockColumns;
  const std::int64_t width = region.blocks * kBlockColumns;
  const std::int64_t columns = std::min(width, columns_ - first);

  float straight[kPiece];
  for (std::int64_t row = region.first_row; row < region.first_row + region.rows; ++row) {
    for (std::int64_t done = 0; done < columns; done += kPiece) {
      const std::int64_t count = std::min(kPiece, columns - done);
      const void* from = straight;
      if (!dense) {
        decode(row, (first + done) / kBlockColumns, count / kBlockColumns, straight);
      } else if (element_step_ == stored_size) {
        from = address(row, first + done);
      } else {
        copy_spaced(reinterpret_cast<std::byte*>(straight), stored_size, address(row, first + done),
                    element_step_, stored_size, count);
      }
      kernels.convert(to + done * size, type, from, stored_type, count);
    }
    std::memset(to + columns * size, 0, (width - columns) * size);
    to += stride;
  }
}

}  // namespace expertile::cpu
