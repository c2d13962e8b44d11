// The largest magnitude in an array, as the bits of a float32. As integers, NaNs sort above
// infinity, so a fault is never lost.
#pragma once

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

inline std::int32_t LargestBits(DType dtype, const void* array, Index first, Index end) {
  Ints peaks = {};
  WithType(dtype, [&]<class T>(T) {
    EachVector(first, end, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Ints size = Ints(Load(static_cast<const T*>(array) + at, n)) & 0x7fffffff;
      peaks = size > peaks ? size : peaks;
    });
  });
  std::int32_t peak = 0;
  for (int i = 0; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
  return peak;
}

}  // namespace sunformer::SUNFORMER_ISA
