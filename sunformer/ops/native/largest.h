// The best of a row of logits, and the largest magnitude in an array, as the bits of a float32. As
// integers, NaNs sort above infinity, so a fault is never lost.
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

inline std::int32_t Best(const float* logits, Index size) {
  Vec highest = Splat(-kInfinity);
  Ints places = {}, is_nan = {};
  EachVector(0, size, [&](Index at, Index count) SUNFORMER_LAMBDA {
    const Vec x = First(count, Load(logits + at, count), -kInfinity);
    is_nan |= x != x;
    places = x > highest ? Ints(LaneIndex()) + std::int32_t(at) : places;
    highest = Larger(x, highest);
  });
  int best = 0;
  for (int i = 0; i < kLanes; ++i) {
    if (is_nan[i]) return -1;
    if (highest[i] > highest[best] || (highest[i] == highest[best] && places[i] < places[best]))
      best = i;
  }
  return __builtin_isfinite(highest[best]) ? places[best] : -1;
}

}  // namespace sunformer::SUNFORMER_ISA
