// Two reductions: amax, the largest magnitude in an array, and argmax, for greedy decoding.
#pragma once

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

// Returns the largest magnitude, as the bits of a float32. As integers, NaNs sort above infinity,
// so a fault is never lost.
inline std::int32_t AmaxBits(DType dtype, const void* array, Index first, Index end) {
  Ints maxima = {};
  WithType(dtype, [&]<class T>(T) {
    EachVector(first, end, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Ints size = Ints(Load(static_cast<const T*>(array) + at, n)) & 0x7fffffff;
      maxima = size > maxima ? size : maxima;
    });
  });
  std::int32_t amax = 0;
  for (int i = 0; i < kLanes; ++i) amax = maxima[i] > amax ? maxima[i] : amax;
  return amax;
}

inline std::int32_t Argmax(const float* logits, Index size) {
  Vec highest = Splat(-kInfinity);
  Ints indices = {}, is_nan = {};
  EachVector(0, size, [&](Index at, Index count) SUNFORMER_LAMBDA {
    const Vec x = MaskLanes(count, Load(logits + at, count), -kInfinity);
    is_nan |= x != x;
    indices = x > highest ? Ints(LaneIndex()) + std::int32_t(at) : indices;
    highest = Maximum(x, highest);
  });
  int best = 0;
  for (int i = 0; i < kLanes; ++i) {
    if (is_nan[i]) return -1;
    if (highest[i] > highest[best] || (highest[i] == highest[best] && indices[i] < indices[best]))
      best = i;
  }
  return __builtin_isfinite(highest[best]) ? indices[best] : -1;
}

}  // namespace sunformer::SUNFORMER_ISA
