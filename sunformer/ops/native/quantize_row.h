// Quantizes one row to int8, with its values along the lanes. The integers are those of quantize.h.
#pragma once

#include "int8_dot.h"

namespace sunformer::SUNFORMER_ISA {

// The int8 scale and its inverse, from the bits of the amax, as in ops/int8.py.
struct Int8Scale {
  Vec factor, scale;  // the scale is NaN if the amax is not finite

  explicit SUNFORMER_INLINE Int8Scale(Ints amax) {
    constexpr std::int32_t kMinAmax = (127 - 110) << 23, kMaxAmax = 0x7f7f0000;
    const Ints finite = amax <= kMaxAmax, raised = amax > kMinAmax ? amax : kMinAmax;
    const Vec top = Vec(((finite ? raised : kMaxAmax) + 0xffff) & ~0xffff);
    factor = Vec((Ints(127.0f / top) + 0x800) & ~0xfff);
    scale = finite ? 1.0f / factor : Splat(__builtin_nanf(""));
  }
};

template <std::size_t kGap>
constexpr std::size_t Partner(std::size_t i) {
  return i ^ kGap;
}

// Calls combine(x, x with lanes `gap` apart exchanged, gap) for each gap, from 1 up.
template <std::size_t kGap = 1, class Combine>
SUNFORMER_INLINE Vec AcrossLanes(Vec x, Combine combine) {
  if constexpr (kGap < kLanes) {
    return AcrossLanes<2 * kGap>(combine(x, Shuffle<Partner<kGap>>(x, x, EachLane{}), kGap),
                                 combine);
  }
  return x;
}

// Multiplies each kRotation values by a Hadamard matrix, in place.
inline void HadamardRotate(float* row, Index size) {
  constexpr int kVectors = kRotation / kLanes;
  for (float* const end = row + size; row < end; row += kRotation) {
    Vec x[kVectors];
    SUNFORMER_UNROLL for (int i = 0; i < kVectors; ++i) {
      x[i] = AcrossLanes(Load(row + i * kLanes), [](Vec own, Vec other, unsigned gap) {
        return Fma(own, (LaneIndex() & gap) != 0 ? Splat(-1) : Splat(1), other);
      });
    }
    SUNFORMER_UNROLL for (int gap = 1; gap < kVectors; gap *= 2) {
      SUNFORMER_UNROLL for (int i = 0; i < kVectors; ++i) {
        if (i & gap) continue;
        const Vec sum = x[i] + x[i + gap];
        x[i + gap] = x[i] - x[i + gap];
        x[i] = sum;
      }
    }
    SUNFORMER_UNROLL for (int i = 0; i < kVectors; ++i) Store(row + i * kLanes, x[i]);
  }
}

// Quantizes `size` values to int8, and returns their scale.
inline float QuantizeRow(const float* row, Index size, std::int8_t* to) {
  const auto higher = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints amax = {};
  EachVector(0, size, [&](Index at, Index count) SUNFORMER_LAMBDA {
    amax = higher(amax, Ints(Load(row + at, count)) & 0x7fffffff);
  });
  const Int8Scale scaling(Ints(AcrossLanes(
      Vec(amax), [&](Vec a, Vec b, unsigned) { return Vec(higher(Ints(a), Ints(b))); })));
  EachVector(0, size, [&](Index at, Index count) SUNFORMER_LAMBDA {
    StoreBytes(to + at, RoundToInt(Load(row + at, count) * scaling.factor), count);
  });
  return scaling.scale[0];
}

}  // namespace sunformer::SUNFORMER_ISA
