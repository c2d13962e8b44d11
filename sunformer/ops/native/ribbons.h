// How a quantized B lies in memory: in ribbons of columns, each one stream as deep as B.
#pragma once

#include "quads.h"

namespace sunformer::SUNFORMER_ISA {

inline constexpr Index kQuadRibbon = kHasTiles ? kSquare : kBlockVectors * kLanes;
inline constexpr int kRibbonVectors = kQuadRibbon / kLanes;
inline constexpr Index kBlockWords = kInt8Block / 4, kTurnWords = kRotation / 4;
static_assert(kBlockWords <= 256 && kPanel % kQuadRibbon == 0);  // a word's place fits in a byte

// The place of a column's word at step `k`.
constexpr Index InRibbon(Index depth, Index column, Index k) {
  const Index across = column % kQuadRibbon;
  return (column - across) * (RoundUp(depth, kRotation) / 4) + k / 4 * kQuadRibbon + across;
}

constexpr Index WordsInBlock(Index depth, Index k) {
  return RoundUp(Min(kInt8Block, depth - k), kRotation) / 4;
}

// A ribbon from step `k` on. With kNibbles, two words share the bytes of one, the first in their
// low halves. A value is then (its 4 bits - 8) times a step from 1 to 16, which kRotation of them
// share.
template <bool kNibbles>
struct RibbonOfB {
  const std::int32_t* words;
  const std::uint8_t* steps;

  RibbonOfB(const Linear& p, Index column, Index k)
      : words(static_cast<const std::int32_t*>(p.b) + (InRibbon(p.K, column, k) >> kNibbles)),
        steps(kNibbles ? p.steps + InRibbon(p.K, column, k) / kTurnWords : nullptr) {}

  // Vector `v` of word `w`, as int8.
  SUNFORMER_INLINE Ints At(std::size_t w, int v) const {
    const Ints stored = Read<Ints>(words + (w >> kNibbles) * kQuadRibbon + v * kLanes);
    if (!kNibbles) return stored;
    const Ints step = LoadBytes(steps + w / kTurnWords * kQuadRibbon + v * kLanes);
    const Ints twice = step | step << 16, codes = (w % 2 ? stored >> 4 : stored) & 0x0f0f0f0f;
    const Bits least = 0x80808080 - Bits(twice << 3 | twice << 11);
    return Ints((Bits(Shorts(codes) * Shorts(twice)) + least) ^ (kOffsetsB ? 0 : 0x80808080));
  }
};

}  // namespace sunformer::SUNFORMER_ISA
