#include "cpu/quantize.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/elements.hpp"
#include "cpu/kernels.hpp"
#include "cpu/strided.hpp"
#include "numeric/block_rounding.hpp"
#include "ops/views.hpp"

namespace expertile::cpu {
namespace {

using nvfp4::kBlock;

/// Consecutive elements of a weight, widened to float32.
struct Chunk {
  static constexpr std::int64_t kCapacity = 2048;

  /// From element `first`, stopping at `end`.
  Chunk(const Tensor& weight, std::int64_t first, std::int64_t end)
      : size(static_cast<int>(std::min(kCapacity, end - first))) {
    alignas(float) std::array<std::byte, sizeof(values)> stored;
    copy_elements(stored.data(), weight, first, size);
    best_kernels().convert(values.data(), DType::kFloat32, stored.data(), weight.dtype(), size);
  }

  int size;
  std::array<float, kCapacity> values;
};

template <class T>
void round_to_nvfp4(const Tensor& weight, std::int64_t matrix, const QuantizedTensor& out) {
  const std::int64_t size = weight.shape()[-2] * weight.shape()[-1];
  const std::int64_t end = (matrix + 1) * size;

  nvfp4::Magnitude largest = 0;
#pragma omp parallel for reduction(max : largest) if (size >= kMinParallelElements)
  for (std::int64_t first = end - size; first < end; first += Chunk::kCapacity) {
    const Chunk chunk(weight, first, end);
    largest = nvfp4::largest_magnitude(chunk.values.data(), chunk.size, largest);
  }

  const nvfp4::Quantizer<T> quantizer(largest);
  out.global_scale().data_as<float>()[matrix] = quantizer.global_scale();
#pragma omp parallel for if (size >= kMinParallelElements)
  for (std::int64_t first = end - size; first < end; first += Chunk::kCapacity) {
    const Chunk chunk(weight, first, end);
    for (int i = 0; i < chunk.size; i += kBlock) {
      const nvfp4::Block block = quantizer(&chunk.values[i]);
      std::memcpy(out.codes().data_as<std::byte>() + (first + i) / 2, &block.codes, kBlock / 2);
      out.scales().data_as<std::uint8_t>()[(first + i) / kBlock] = block.scale;
    }
  }
}

/// `round` is one of block_rounding.hpp.
template <class Round>
void round_own_blocks(const Tensor& weight, const QuantizedTensor& out, Round round) {
#pragma omp parallel for if (weight.size() >= kMinParallelElements)
  for (std::int64_t first = 0; first < weight.size(); first += Chunk::kCapacity) {
    const Chunk chunk(weight, first, weight.size());
    for (int i = 0; i < chunk.size; i += kRoundedColumns) {
      const auto block = round(&chunk.values[i]);
      std::memcpy(out.codes().data_as<std::byte>() + (first + i) / 2, &block.codes,
                  sizeof(block.codes));
      out.scales().data_as<decltype(block.scale)>()[(first + i) / kRoundedColumns] = block.scale;
    }
  }
}

void round_to_fp8(const Tensor& weight, const QuantizedTensor& out) {
  constexpr int kSide = scale_block(Encoding::kFp8).rows;
  const std::int64_t rows = weight.shape()[-2];
  const std::int64_t columns = weight.shape()[-1];
  const Shape& blocks = out.scales().shape();
#pragma omp parallel for if (weight.size() >= kMinParallelElements)
  for (std::int64_t block = 0; block < out.scales().size(); ++block) {
    const std::int64_t matrix = block / blocks[-1] / blocks[-2];
    const std::int64_t top = block / blocks[-1] % blocks[-2] * kSide;
    const std::int64_t left = block % blocks[-1] * kSide;
    const std::int64_t width = std::min<std::int64_t>(kSide, columns - left);
    const auto for_each_row = [&](auto visit) {
      for (std::int64_t row = top; row < std::min(rows, top + kSide); ++row) {
        const std::int64_t first = (matrix * rows + row) * columns + left;
        visit(Chunk(weight, first, first + width), out.codes().data_as<std::uint8_t>() + first);
      }
    };
    nvfp4::Magnitude largest = 0;
    for_each_row([&](const Chunk& row, const std::uint8_t* /*codes*/) {
      largest = nvfp4::largest_magnitude(row.values.data(), row.size, largest);
    });
    const RoundToFp8 round(largest);
    out.scales().data_as<float>()[block] = round.scale();
    for_each_row([&](const Chunk& row, std::uint8_t* codes) {
      std::transform(row.values.begin(), row.values.begin() + row.size, codes, round);
    });
  }
}

}  // namespace

void quantize(const Tensor& weight, const QuantizedTensor& out) {
  const std::int64_t matrices = out.global_scale().size();
  std::fill_n(out.global_scale().data_as<float>(), matrices, 1.0F);
  with_float_type(weight.dtype(), [&]<class T>(T /*type*/) {
    switch (out.format()) {
      case Format::kMxfp4:
        return round_own_blocks(weight, out, RoundToMxfp4<T>());
      case Format::kInt4:
        return round_own_blocks(weight, out, RoundToInt4<T>());
      case Format::kFp8:
        return round_to_fp8(weight, out);
      case Format::kNvfp4:
        for (std::int64_t matrix = 0; matrix < matrices; ++matrix) {
          round_to_nvfp4<T>(weight, matrix, out);
        }
    }
  });
}

void dequantize(const QuantizedTensor& weight, const Tensor& out) {
  const QuantizedMatrices matrices = ops::matrices_of(weight);
  const std::int64_t size = matrices.rows * matrices.columns;
#pragma omp parallel for collapse(2) if (out.size() >= kMinParallelElements)
  for (std::int64_t matrix = 0; matrix < out.size() / size; ++matrix) {
    for (std::int64_t first = 0; first < size; first += kBlock) {
      matrices.decode<kBlock>(matrix, first, out.data_as<float>() + matrix * size + first);
    }
  }
}

void copy_scales(const QuantizedTensor& weight, ScaleLayout layout, const Tensor& out) {
  const QuantizedMatrices matrices = ops::matrices_of(weight);
  const std::int64_t count = out.shape().without_last(2).product();
  const std::int64_t quads = matrices.scale_quads();
#pragma omp parallel for collapse(2) if (out.size() >= kMinParallelElements)
  for (std::int64_t matrix = 0; matrix < count; ++matrix) {
    for (std::int64_t quad = 0; quad < quads; ++quad) {
      matrices.copy_scale_quad(matrix, quad, layout == ScaleLayout::kSwizzled,
                               out.data_as<std::uint8_t>());
    }
  }
}

}  // namespace expertile::cpu
