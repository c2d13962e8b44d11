// The packed layout of a quantized B: micro-panels of kInt8Panel columns, each one contiguous
// stream as deep as B.
#pragma once

#include "int8_dot.h"

namespace sunformer::SUNFORMER_ISA {

inline constexpr Index kInt8Panel = kHasAmx ? kSquare : kBlockVectors * kLanes;
inline constexpr int kInt8Vectors = kInt8Panel / kLanes;
inline constexpr Index kBlockWords = kInt8Block / 4, kRotationWords = kRotation / 4;
static_assert(kBlockWords <= 256 && kPanel % kInt8Panel == 0);  // a word's index fits in a byte

// Returns the offset, in words, of a column at step `k`.
constexpr Index PackedOffset(Index depth, Index column, Index k) {
  const Index across = column % kInt8Panel;
  return (column - across) * (RoundUp(depth, kRotation) / 4) + k / 4 * kInt8Panel + across;
}

constexpr Index WordsInBlock(Index depth, Index k) {
  return RoundUp(Min(kInt8Block, depth - k), kRotation) / 4;
}

// A micro-panel from step `k` on. With kInt4, two words share the bytes of one, the first in their
// low halves. A value is then (its 4 bits - 8) times a step from 1 to 16, which kRotation of them
// share.
template <bool kInt4>
struct PackedPanel {
  const std::int32_t* words;
  const std::uint8_t* steps;

  PackedPanel(const Matmul& p, Index column, Index k)
      : words(static_cast<const std::int32_t*>(p.b) + (PackedOffset(p.K, column, k) >> kInt4)),
        steps(kInt4 ? p.steps + PackedOffset(p.K, column, k) / kRotationWords : nullptr) {}

  // Returns vector `v` of word `w`, as int8.
  SUNFORMER_INLINE Ints At(std::size_t w, int v) const {
    const Ints stored = Read<Ints>(words + (w >> kInt4) * kInt8Panel + v * kLanes);
    if (!kInt4) return stored;
    const Ints step = LoadBytes(steps + w / kRotationWords * kInt8Panel + v * kLanes);
    const Ints twice = step | step << 16, codes = (w % 2 ? stored >> 4 : stored) & 0x0f0f0f0f;
    const Bits least = 0x80808080 - Bits(twice << 3 | twice << 11);
    return Ints((Bits(Shorts(codes) * Shorts(twice)) + least) ^ (kUnsignedB ? 0 : 0x80808080));
  }
};

}  // namespace sunformer::SUNFORMER_ISA
