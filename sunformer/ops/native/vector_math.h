// Element-wise functions on vectors. Each passes a NaN through, so that a fault stays visible.
#pragma once

#include <type_traits>

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

// Evaluates a polynomial by Horner's rule. Coefficients start with the constant term.
template <class... Higher>
SUNFORMER_INLINE Vec Polynomial(Vec x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return Splat(constant);
  } else {
    return Fma(x, Polynomial(x, higher...), Splat(constant));
  }
}

// Returns 2^x for x <= 0: exactly 1 at 0, and exactly 0 at -inf. The relative error is 2e-7, or
// 9e-5 where the result is about to be rounded to T = BFloat16, whose own error is 4e-3.
template <class T = float>
SUNFORMER_INLINE Vec Exp2(Vec x) {
  // Minimax polynomials of 2^f on [0, 1], with a constant term of 1.
  const auto power = [](Vec f) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return Polynomial(f, 1.0f, 0.695116787f, 0.22764499f, 0.0770670429f);
    } else {
      return Polynomial(f, 1.0f, 0.693151312f, 0.24016445f, 0.0557999132f, 0.00901703028f,
                        0.00186713009f);
    }
  };
#if defined(__AVX512F__)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xffff, power(fraction), x);
#else
  // Adding 1.5 * 2^23 rounds to an integer in the low bits, and 127 makes that an exponent.
  constexpr float kShifter = 0x1.8p23f + 127;
  const Vec nearest = x + kShifter;
  const Vec floor = nearest - kShifter > x ? nearest - 1.0f : nearest;
  return x < -126.0f ? Vec{} : power(x - (floor - kShifter)) * Vec(Bits(floor) << 23);
#endif
}

// Returns 1 / x for x >= 1. Dividing takes longer than all the rest of an activation, so a result
// that is about to be rounded to T = BFloat16 takes the processor's estimate, good to 6e-5.
template <class T>
SUNFORMER_INLINE Vec Reciprocal(Vec x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, BFloat16>) return _mm512_maskz_rcp14_ps(0xffff, x);
#endif
  return 1.0f / x;
}

SUNFORMER_INLINE Vec Tanh(Vec x) {
  const Bits sign = Bits(x) & 0x80000000;
  const Vec size = Vec(Bits(x) ^ sign);
  const Vec decay = Exp2(size * (-2 * kLog2E));
  const Vec far = Vec(Bits((1.0f - decay) / (1.0f + decay)) | sign);
  // Near zero 1 - decay cancels, so the Taylor series takes over.
  const Vec series = Polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
  return size < 0.3f ? x * series : far;
}

// Returns random bits for counter `position` of the stream `seed`, for scalars or vectors. This is
// `random_bits` of ops/dropout.py: a Weyl sequence through MurmurHash3's finaliser.
template <class U>
SUNFORMER_INLINE U RandomBits(std::uint32_t seed, U position) {
  U x = position * 0x9e3779b9u + seed;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace sunformer::SUNFORMER_ISA
