// The arguments of the kernels in linear.cuh. The host includes this too.
#pragma once

namespace expertile::device {

struct NormalizeRowsParams {
  static constexpr int kThreads = 256;

  const void* from;
  void* to;
  const float* weights;
  int width;
  float epsilon;
};

struct NarrowRowsParams {
  static constexpr int kThreads = 256;

  const float* sums;
  int sum_stride;
  void* y;
  int width;
  bool adds;  ///< To what `y` holds.
};

}  // namespace expertile::device
