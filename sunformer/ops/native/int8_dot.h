// The int8 dot product of words of four values from -127 to 127, by VNNI's vpdpbusd, AVX2's
// vpmaddubsw, Arm's sdot or plain vectors. Every instruction set gives exact sums.
#pragma once

#include "amx.h"
#include "microkernel.h"

namespace sunformer::SUNFORMER_ISA {

// x86's vector instructions multiply signed bytes by unsigned ones. So B is stored with 128 added,
// and 128 times the total of A's line is taken off each sum.
#if defined(__AVX2__)
inline constexpr bool kUnsignedB = !kHasAmx;
#else
inline constexpr bool kUnsignedB = false;
#endif

// Without VNNI they add each two products in an int16, which saturates if two neighbours of A add
// up to more than 128 either way. Few do, so those are split when A is packed: see `Excess`.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
inline constexpr bool kPairsSaturate = true;
#else
inline constexpr bool kPairsSaturate = false;
#endif

using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));

// Adds the dot product of each word of a and b to `sum`. It is assembly, since GCC copies or spills
// the intrinsics' sums.
SUNFORMER_INLINE Ints DotInt8(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
#elif defined(__AVX2__)
  static const Shorts kOnes = Shorts{} + 1;
  Ints part;
  asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(part)
#if defined(__AVX512F__)
      : "v"(b), "v"(a), "v"(kOnes));
#else  // 12 sums leave no register for the ones
      : "v"(b), "v"(a), "m"(kOnes));
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
  sum = vdotq_s32(sum, int8x16_t(a), int8x16_t(b));
#else
  const auto low = [](Ints x) { return Shorts(x) << 8 >> 8; };
  const Ints pairs = Ints(low(a) * low(b) + (Shorts(a) >> 8) * (Shorts(b) >> 8));
  sum += (pairs << 16 >> 16) + (pairs >> 16);
#endif
  return sum;
}

// Adds each word's four bytes to `totals`. It is right only where B is unsigned.
SUNFORMER_INLINE Ints AddBytes(Ints totals, Ints word) {
  return DotInt8(word, Ints{} + 0x01010101, totals);
}

// Rounds to the nearest integer, and to the even one on a tie.
SUNFORMER_INLINE Ints RoundToInt(Vec x) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtps_epi32(0xffff, x));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtps_epi32(x));
#elif defined(__aarch64__)
  return vcvtnq_s32_f32(x);
#else
  volatile Vec rounded = x;  // or the caller's product and this sum could become one operation
  return Ints(Bits(rounded + 0x1.8p23f) - Bits(Splat(0x1.8p23f)));
#endif
}

// Packs the same lane of four vectors into one word.
SUNFORMER_INLINE Ints ToBytes(const Ints (&q)[4]) {
#if defined(__AVX2__)
  const Ints order = Ints(LaneIndex() % 4 * 0x01010101 + 0x0c080400);
#endif
#if defined(__AVX512F__)
  const auto half = [&](int i) { return _mm512_packs_epi32(__m512i(q[i]), __m512i(q[i + 1])); };
  return Ints(_mm512_shuffle_epi8(_mm512_packs_epi16(half(0), half(2)), __m512i(order)));
#elif defined(__AVX2__)
  const auto half = [&](int i) { return _mm256_packs_epi32(__m256i(q[i]), __m256i(q[i + 1])); };
  return Ints(_mm256_shuffle_epi8(_mm256_packs_epi16(half(0), half(2)), __m256i(order)));
#else
  return (q[0] & 0xff) | (q[1] & 0xff) << 8 | (q[2] & 0xff) << 16 | q[3] << 24;
#endif
}

inline constexpr std::int32_t kExcessBytes = 0xff00ff00;

// Returns the second byte of each pair that could saturate, and zeros elsewhere. A word without
// these is safe, and so are they alone. On normal values about one word in 40 has any.
SUNFORMER_INLINE Ints Excess(Ints word) {
  const Shorts pairs = Shorts(word), sum = (pairs << 8 >> 8) + (pairs >> 8);
  return Ints(((sum > 128) | (sum < -128)) & pairs & (Shorts{} - 256));
}

// Returns a bit for each lane that is not 0.
SUNFORMER_INLINE std::uint32_t NonzeroLanes(Ints x) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(x), __m512i(x));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(x != 0));
#else
  std::uint32_t lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= (x[i] != 0) << i;
  return lanes;
#endif
}

struct Int8Format {
  using Words = Ints;
  static constexpr Index kPerWord = 4;

  static SUNFORMER_INLINE Ints MultiplyAdd(Ints a, Ints b, Ints sum) { return DotInt8(a, b, sum); }
};

}  // namespace sunformer::SUNFORMER_ISA
