// SIMD vectors of the widest size that this translation unit's instruction set has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SUNFORMER_INLINE inline __attribute__((always_inline))
#define SUNFORMER_LAMBDA __attribute__((always_inline))
#define SUNFORMER_UNROLL _Pragma("GCC unroll 32")

namespace sunformer::SUNFORMER_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Bits16 = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.44269504088896341f;

constexpr Index Min(Index a, Index b) { return a < b ? a : b; }
constexpr Index Max(Index a, Index b) { return a > b ? a : b; }
constexpr Index Clamp(Index x, Index low, Index high) { return Min(Max(x, low), high); }
constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index RoundUp(Index a, Index b) { return CeilDiv(a, b) * b; }

template <class V>
SUNFORMER_INLINE V Read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Writes as Elements, and not as bytes, which would make the compiler reload every size and
// pointer.
template <class Element, class V>
SUNFORMER_INLINE void Write(void* to, V value) {
  typedef Element Unaligned __attribute__((vector_size(sizeof(V)), aligned(sizeof(Element))));
  *static_cast<Unaligned*>(to) = (Unaligned)value;
}

// Broadcasts a word. It does no arithmetic, since a word may hold two bfloat16 numbers.
SUNFORMER_INLINE Vec SplatWord(const float* word) {
  return Vec(Bits{} + Read<std::uint32_t>(word));
}
SUNFORMER_INLINE Vec Splat(float x) { return SplatWord(&x); }
SUNFORMER_INLINE Vec Maximum(Vec a, Vec b) { return a > b ? a : b; }

SUNFORMER_INLINE Vec Fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Lane movements.

using EachLane = std::make_index_sequence<kLanes>;

template <std::size_t... I>
SUNFORMER_INLINE Bits Iota(std::index_sequence<I...>) {
  return Bits{I...};
}
SUNFORMER_INLINE Bits LaneIndex() { return Iota(EachLane{}); }

// Lane i of the result is lane From(i) of a and b laid end to end.
template <std::size_t (*From)(std::size_t), std::size_t... I>
SUNFORMER_INLINE Vec Shuffle(Vec a, Vec b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, From(I)...);
#else
  return __builtin_shuffle(a, b, Bits{std::integral_constant<std::uint32_t, From(I)>()...});
#endif
}

// Within each four lanes, interleaves the lower or the upper halves of a and b.
template <int kHalf>
constexpr std::size_t Zipped(std::size_t i) {
  return i / 4 * 4 + 2 * kHalf + i % 4 / 2 + i % 2 * kLanes;
}

// Takes the even or the odd fours of a, and then of b.
template <int kOdd>
constexpr std::size_t Unzipped(std::size_t i) {
  return i / 4 * 8 + 4 * kOdd + i % 4;
}

// Transposes each square of 4 x 4, and then the squares. Every shuffle is one instruction.
SUNFORMER_INLINE void Transpose(Vec (&rows)[kLanes]) {
  SUNFORMER_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    SUNFORMER_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      if (round < 4) {
        const int from = i / 2 * 4 + i % 2;
        next[2 * i] = Shuffle<Zipped<0>>(rows[from], rows[from + 2], EachLane{});
        next[2 * i + 1] = Shuffle<Zipped<1>>(rows[from], rows[from + 2], EachLane{});
      } else if constexpr (kLanes > 4) {
        const int from = i / 4 * 8 + i % 4;
        next[i] = Shuffle<Unzipped<0>>(rows[from], rows[from + 4], EachLane{});
        next[i + kLanes / 2] = Shuffle<Unzipped<1>>(rows[from], rows[from + 4], EachLane{});
      }
    }
    SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Reduces each of a strip's vectors to a number, with one transpose for kLanes of them.
template <class Combine>
SUNFORMER_INLINE void ReduceRows(const Vec* rows, float* results, Combine combine) {
  for (Index first = 0; first < kStrip; first += kLanes) {
    Vec block[kLanes];
    SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = rows[first + i];
    Transpose(block);
    SUNFORMER_UNROLL for (int i = 1; i < kLanes; ++i) block[0] = combine(block[0], block[i]);
    Write<float>(results + first, block[0]);
  }
}

inline void SumRows(const Vec* rows, float* sums) {
  ReduceRows(rows, sums, [](Vec a, Vec b) { return a + b; });
}

inline void MaxRows(const Vec* rows, float* maxima) {
  ReduceRows(rows, maxima, [](Vec a, Vec b) { return Maximum(a, b); });
}

SUNFORMER_INLINE float Sum(Vec x) {
  float total = 0;
  SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) total += x[i];
  return total;
}

// Returns x in the first `count` lanes, and `rest` in the others.
SUNFORMER_INLINE Vec MaskLanes(Index count, Vec x, float rest = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return x;
  return Ints(LaneIndex()) < static_cast<std::int32_t>(count) ? x : Splat(rest);
}

// Calls function(T{}) with the element type T of `dtype`.
template <class Function>
SUNFORMER_INLINE auto WithType(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(float{});
}

// Loads upcast to float32. Stores round to nearest even, and keep infinities and NaNs.

// Loads 16-bit values into 32-bit lanes. Without the intrinsics, GCC converts each half apart.
SUNFORMER_INLINE Bits Read16(const void* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, Read<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(Read<__m128i>(from)));
#else
  return __builtin_convertvector(Read<Bits16>(from), Bits);
#endif
}
SUNFORMER_INLINE void Write16(void* to, Bits x) {  // each lane is below 2^16
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i low = _mm256_castsi256_si128(__m256i(x));
  Write<std::uint16_t>(to, _mm_packus_epi32(low, _mm256_extracti128_si256(__m256i(x), 1)));
#else
  Write<std::uint16_t>(to, __builtin_convertvector(x, Bits16));
#endif
}

SUNFORMER_INLINE Vec Load(const float* from) { return Read<Vec>(from); }
SUNFORMER_INLINE void Store(float* to, Vec x) { Write<float>(to, x); }

SUNFORMER_INLINE Vec Load(const BFloat16* from) { return Vec(Read16(from) << 16); }
SUNFORMER_INLINE void Store(BFloat16* to, Vec x) {
#if defined(__AVX512BF16__)
  Write<std::uint16_t>(to, _mm512_cvtneps_pbh(x));
#else
  const Bits rounded = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;
  Write16(to, x == x ? rounded : Bits{} + 0x7fc0);
#endif
}

SUNFORMER_INLINE Vec Load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, Read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(Read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(Read<float16x4_t>(from));
#else
  const Bits half = Read16(from), size = half & 0x7fff;
  const Bits normal = (size << 13) + ((127 - 15) << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Ints(size), Vec) * 0x1p-24f);
  const Bits finite = size < 0x400 ? subnormal : normal;
  return Vec((size < 0x7c00 ? finite : normal | 0x7f800000) | (half & 0x8000) << 16);
#endif
}

SUNFORMER_INLINE void Store(Float16* to, Vec x) {
#if defined(__AVX512F__)
  Write<std::uint16_t>(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  Write<std::uint16_t>(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  Write<std::uint16_t>(to, vcvt_f16_f32(x));
#else
  const Bits size = Bits(x) & 0x7fffffff;
  const Bits normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal =
      Bits(Vec(size) + 0.5f) - Bits(Splat(0.5f));  // the last bit of 0.5 is 2^-24
  const Bits finite = Vec(size) < 0x1p-14f ? subnormal : normal;
  const Bits special = x == x ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  Write16(to, (Vec(size) < 0x1p16f ? finite : special) | (Bits(x) >> 16 & 0x8000));
#endif
}

template <class Byte>
SUNFORMER_INLINE Ints LoadBytes(const Byte* from) {
  constexpr bool kSigned = Byte(-1) < 0;
#if defined(__AVX512F__)
  const __m128i x = Read<__m128i>(from);
  return Ints(kSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, x)
                      : _mm512_maskz_cvtepu8_epi32(0xffff, x));
#elif defined(__AVX2__)
  const __m128i x = _mm_cvtsi64_si128(Read<long long>(from));
  return Ints(kSigned ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
#else
  const Ints x = __builtin_convertvector(Read<Bytes>(from), Ints);
  return kSigned ? x : x & 0xff;
#endif
}
SUNFORMER_INLINE Vec Load(const std::int8_t* from) {
  return __builtin_convertvector(LoadBytes(from), Vec);
}
SUNFORMER_INLINE void StoreBytes(std::int8_t* to, Ints x, Index count) {
  const Bytes bytes = __builtin_convertvector(x, Bytes);
  std::memcpy(to, &bytes, count);
}

// The same for the end of a row, where only `count` elements exist. Missing ones read as zero.

template <class T>
SUNFORMER_INLINE Vec Load(const T* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return Load(from);
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return Load(padded);
}

template <class T>
SUNFORMER_INLINE void Store(T* to, Vec x, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return Store(to, x);
  T padded[kLanes];
  Store(padded, x);
  if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

// Calls step(at, count) for each vector of a row. The compiler sees that all but the last are
// whole.
template <class Step>
SUNFORMER_INLINE void EachVector(Index first, Index end, Step step) {
  for (; first + kLanes <= end; first += kLanes) step(first, kLanes);
  if (first < end) step(first, end - first);
}

}  // namespace sunformer::SUNFORMER_ISA
