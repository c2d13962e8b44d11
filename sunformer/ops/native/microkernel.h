// The GEMM microkernel, which serves attention and the linear layers, forward and backward.
//
// Operands are made of 32-bit words. A word is one float32, or two bfloat16 numbers that are
// neighbours along the summed axis. Either way a step broadcasts a word of A, multiplies it by a
// vector of words of B, and adds to float32 accumulators.
#pragma once

#include "amx.h"
#include "prefetch.h"

namespace sunformer::SUNFORMER_ISA {

struct Float32Format {
  using Words = Vec;
  static constexpr Index kPerWord = 1;

  // With 16 registers it is assembly: GCC moves the intrinsic's sums between the unrolled steps
  // and spills some, which costs a third of the speed.
  static SUNFORMER_INLINE Vec MultiplyAdd(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return Fma(a, b, sum);
#endif
  }

  // Loads a vector of words from the `count` elements at `from`.
  template <class T>
  static SUNFORMER_INLINE Vec LoadAlong(const T* from, Index count) {
    return Load(from, count);
  }
  static SUNFORMER_INLINE void StoreAlong(float* to, Vec x) { Store(to, x); }
  // Returns a vector of words that each take one element from each of kPerWord rows.
  static SUNFORMER_INLINE Vec Across(const Vec* rows) { return rows[0]; }
};

template <class T>
struct FormatOf {
  using Type = Float32Format;
};

#if defined(__AVX512BF16__)
struct BFloat16Format {
  using Words = Vec;
  static constexpr Index kPerWord = 2;

  static SUNFORMER_INLINE Vec MultiplyAdd(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
  static SUNFORMER_INLINE Vec LoadAlong(const BFloat16* from, Index count) {
    return Vec(_mm512_maskz_loadu_epi16((std::uint64_t{1} << Clamp(count, 0, 32)) - 1, from));
  }
  static SUNFORMER_INLINE void StoreAlong(float* to, Vec x) {
    Write<float>(to, _mm512_cvtneps_pbh(x));
  }
  static SUNFORMER_INLINE Vec Across(const Vec* rows) {
    const Bits order = LaneIndex() | (LaneIndex() + 16) << 16;
    const __m512bh halves = _mm512_cvtne2ps_pbh(rows[1], rows[0]);
    return Vec(_mm512_permutexvar_epi16(__m512i(order), (__m512i)halves));
  }
};

template <>
struct FormatOf<BFloat16> {
  using Type = BFloat16Format;
};
#endif

// The format in which elements of type T are multiplied.
template <class T>
using Format = typename FormatOf<T>::Type;

// C (rows x columns) from A (rows x depth) and B (depth x columns). Strides and depth count words.
// `rows` is even and `columns` a multiple of kLanes. A has two strides, so it can be a transpose.
struct GemmArgs {
  Index rows, columns, depth;
  const float* a;
  Index a_row, a_depth;
  const float* b;
  Index b_depth;
  float* c;
  Index c_row;
};

// The register block of C: 6 x 4 vectors take 24 of 32 registers, and 6 x 2 take 12 of 16. Each
// step then loads 10 values for 24 multiply-adds, so arithmetic is the limit and loads are not.
inline constexpr int kBlockRows = 6, kBlockVectors = kRegisters / 8;

// Hides how a pointer was made. Otherwise GCC works out all 24 addresses of a block, and spills
// them.
template <class T>
SUNFORMER_INLINE T* Opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Computes one register block of C. Every element is summed in order of depth whatever the block's
// shape, so tiling changes no bit. Each four steps prefetch `kLines` cache lines: a burst of them
// would stall.
template <class F, bool kAdd, int kRows, int kVectors, int kLines = 4>
SUNFORMER_INLINE void Microkernel(const GemmArgs& p, Index row, Index column, float factor,
                                  Prefetcher& prefetcher) {
  const Index a_row = p.a_row, a_depth = p.a_depth, b_depth = p.b_depth, c_row = p.c_row;
  const float* a = p.a + row * a_row;
  const float* b = p.b + column;
  float* c = p.c + row * c_row + column;

  Vec sums[kRows][kVectors];
  const float* from = c;
  SUNFORMER_UNROLL for (int r = 0; r < kRows; ++r, from = Opaque(from + c_row)) {
    SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = kAdd ? Load(from + v * kLanes) : Vec{};
    }
  }
  const auto steps = [&]<int kCount>() SUNFORMER_LAMBDA {
    SUNFORMER_UNROLL for (int i = 0; i < kCount; ++i, a += a_depth, b += b_depth) {
      Vec right[kVectors];
      SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = Load(b + v * kLanes);
      SUNFORMER_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec left = SplatWord(a + r * a_row);
        SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = F::MultiplyAdd(left, right[v], sums[r][v]);
        }
      }
      asm volatile("" : "+r"(a), "+r"(b));  // or GCC would load for all four at once, and spill
    }
  };
  Index left = p.depth;
  if (Prefetcher::Cursor& saved = prefetcher.Next(); saved.rows > 0) {
    Prefetcher::Cursor cursor = saved;
    for (; left >= 4 && cursor.rows > 0; left -= 4) {
      SUNFORMER_UNROLL for (int i = 0; i < kLines; ++i) cursor.Step();
      steps.template operator()<4>();
    }
    saved = cursor;
  }
  for (; left >= 4; left -= 4) steps.template operator()<4>();
  for (; left; --left) steps.template operator()<1>();
  SUNFORMER_UNROLL for (int r = 0; r < kRows; ++r, c = Opaque(c + c_row)) {
    SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
      Store(c + v * kLanes, kAdd ? sums[r][v] : sums[r][v] * factor);
    }
  }
}

// Computes C from `column` on, in the widest blocks that fit. A block of B stays in the first-level
// cache while the rows of A pass over it.
template <class F, bool kAdd, int kVectors = kBlockVectors>
__attribute__((noinline)) void VectorGemm(const GemmArgs& p, Index column, float factor,
                                          Prefetcher& prefetcher) {
  // Narrow blocks are taller, to keep enough independent sums in flight.
  constexpr int kRows = 2 * kVectors <= kBlockVectors ? 8 : kBlockRows;
  for (; column + kVectors * kLanes <= p.columns; column += kVectors * kLanes) {
    Index row = 0;
    for (; row + kRows <= p.rows; row += kRows) {
      Microkernel<F, kAdd, kRows, kVectors>(p, row, column, factor, prefetcher);
    }
    if (row + 4 <= p.rows) {
      Microkernel<F, kAdd, 4, kVectors>(p, row, column, factor, prefetcher);
      row += 4;
    }
    if (row < p.rows) Microkernel<F, kAdd, 2, kVectors>(p, row, column, factor, prefetcher);
  }
  if constexpr (kVectors > 1) {
    if (column < p.columns) VectorGemm<F, kAdd, kVectors - 1>(p, column, factor, prefetcher);
  }
}

// Whether AMX multiplies that format.
template <class F>
inline constexpr bool kOnAmx = kHasAmx && F::kPerWord == 2;

// Computes a strip of C on AMX, up to four tiles at a time. A tile's operand has to be 16 whole
// rows in memory, so a transposed A and the end of the depth go through a copy.
template <class F, bool kAdd, int kTiles = 4>
__attribute__((noinline)) void AmxGemm(const GemmArgs& p, Index column, float factor,
                                       Prefetcher& prefetcher) {
  const auto each_tile = [](auto function) SUNFORMER_LAMBDA {
    [&]<int... I>(std::integer_sequence<int, I...>) SUNFORMER_LAMBDA {
      (function(Tile<I>{}, std::integral_constant<int, 6 + I % 2>{}, I * kTileSide), ...);
    }(std::make_integer_sequence<int, kTiles>{});
  };
  Vec left[kLanes], right[kLanes][kTiles];
  for (; column + kTiles * kTileSide <= p.columns; column += kTiles * kTileSide) {
    float* const c = p.c + column;
    each_tile([&](auto tile, auto, Index at)
                  SUNFORMER_LAMBDA { kAdd ? tile.Load(c + at, p.c_row) : tile.Zero(); });
    for (Index w = 0; w < p.depth; w += kTileSide) {
      const Index words = Min(p.depth - w, kTileSide);
      const float *a = p.a + w * p.a_depth, *b = p.b + w * p.b_depth + column;
      Index a_row = p.a_row, b_depth = p.b_depth;
      if (p.a_depth != 1) {
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
          left[i] = i < words ? Load(a + i * p.a_depth) : Vec{};
        }
        Transpose(left);
      } else if (words < kTileSide) {
        for (int i = 0; i < kLanes; ++i) left[i] = Load(a + i * a_row, words);
      }
      if (p.a_depth != 1 || words < kTileSide) a = reinterpret_cast<float*>(left), a_row = kLanes;
      if (words < kTileSide) {
        for (int i = 0; i < kLanes; ++i) {
          for (int v = 0; v < kTiles; ++v) {
            right[i][v] = i < words ? Load(b + i * b_depth + v * kLanes) : Vec{};
          }
        }
        b = reinterpret_cast<float*>(right), b_depth = kTiles * kLanes;
      }
      Tile<4>::Load(a, a_row);
      each_tile([&](auto tile, auto free, Index at) SUNFORMER_LAMBDA {
        Tile<free>::Load(b + at, b_depth);
        tile.template MultiplyAdd<F::kPerWord, 4, free>();
      });
      prefetcher.Fetch(8);
    }
    each_tile([&](auto tile, auto, Index at) SUNFORMER_LAMBDA { tile.Store(c + at, p.c_row); });
    for (float* row = c; factor != 1 && row < c + kTileSide * p.c_row; row += p.c_row) {
      each_tile([&](auto, auto, Index at)
                    SUNFORMER_LAMBDA { Store(row + at, Load(row + at) * factor); });
    }
  }
  if constexpr (kTiles > 1) {
    if (column < p.columns) AmxGemm<F, kAdd, kTiles - 1>(p, column, factor, prefetcher);
  }
}

// C = factor * A B. In this and the next, C has kStrip rows.
template <class F, bool kAdd = false>
void Gemm(const GemmArgs& p, float factor, Prefetcher& prefetcher) {
  if constexpr (kOnAmx<F>) {
    AmxGemm<F, kAdd>(p, 0, factor, prefetcher);
  } else {
    VectorGemm<F, kAdd>(p, 0, factor, prefetcher);
  }
}

// C += A B
template <class F>
void GemmAccumulate(const GemmArgs& p, Prefetcher& prefetcher) {
  Gemm<F, true>(p, 1, prefetcher);
}

// Runs the microkernel's multiply-adds with no loads, to measure the peak rate, and returns the
// FLOPs.
template <class F>
double MultiplyAddLoop(Index iterations) {
  if constexpr (kHasAmx && F::kPerWord > 1) return AmxPeakLoop<F::kPerWord>(iterations);
  constexpr int kSums = kBlockRows * kBlockVectors;
  volatile float opaque = 0x1p-20f;  // keeps the compiler from folding or merging the chains
  using Words = typename F::Words;
  const Words factor = Words(Splat(opaque));
  Words sums[kSums];
  SUNFORMER_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = Words(Splat(opaque));
  for (Index n = 0; n < iterations; ++n) {
    SUNFORMER_UNROLL for (int i = 0; i < kSums; ++i) sums[i] =
        F::MultiplyAdd(factor, factor, sums[i]);
  }
  SUNFORMER_UNROLL for (int i = 0; i < kSums; ++i) opaque = sums[i][0] + sums[i][kLanes - 1];
  return 2.0 * iterations * kSums * kLanes * F::kPerWord;
}

}  // namespace sunformer::SUNFORMER_ISA
