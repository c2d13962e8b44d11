// Element-wise functions on vectors. Each passes a NaN through, so that a fault stays visible.
#pragma once

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

// 2^x for x <= 0, to 2 units in the last place. Exactly 1 at 0, and exactly 0 below -126.
SUNFORMER_INLINE Vec Exp2(Vec x) {
  // Adding 1.5 * 2^23 rounds x to an integer in the low bits, and 127 makes that an exponent.
  constexpr float kShifter = 0x1.8p23f + 127;
  const Vec shifted = x + kShifter;
  const Vec f = x - (shifted - kShifter);
  // The minimax polynomial of 2^f on [-1/2, 1/2] with a constant term of 1.
  Vec p = Fma(f, Splat(0.00132647273f), Splat(0.00967151299f));
  p = Fma(f, p, Splat(0.0555073358f));
  p = Fma(f, p, Splat(0.240222424f));
  p = Fma(f, p, Splat(0.693147004f));
  p = Fma(f, p, Splat(1));
  return x < -126.0f ? Vec{} : p * Vec(Bits(shifted) << 23);
}

SUNFORMER_INLINE Vec Tanh(Vec x) {
  const Bits sign = Bits(x) & 0x80000000;
  const Vec size = Vec(Bits(x) ^ sign);
  const Vec decay = Exp2(size * (-2 * kLog2E));
  const Vec far = Vec(Bits((1.0f - decay) / (1.0f + decay)) | sign);
  // Near zero 1 - decay cancels, so the Taylor series takes over.
  const Vec square = x * x;
  Vec series = Fma(square, Splat(62.0f / 2835), Splat(-17.0f / 315));
  series = Fma(square, series, Splat(2.0f / 15));
  series = Fma(square, series, Splat(-1.0f / 3));
  return size < 0.3f ? Fma(x * square, series, x) : far;
}

// Random bits for counter `position` of the stream `seed`, for scalars or vectors. This is
// `random_bits` of ops/dropout.py: a Weyl sequence through MurmurHash3's finaliser.
template <class U>
SUNFORMER_INLINE U RandomBits(std::uint32_t seed, U position) {
  U x = position * 0x9e3779b9u + seed;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace sunformer::SUNFORMER_ISA
