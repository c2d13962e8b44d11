// The GEMV for int8 and int4 weights: a matmul of a few rows, as in decoding. Reading the weights
// is what takes the time, so each micro-panel is prefetched as one steady stream while the rows
// pass over what has arrived. The sums and their order are those of int8_gemm.h.
#pragma once

#include "pack.h"
#include "packed_panels.h"
#include "quantize_row.h"

namespace sunformer::SUNFORMER_ISA {

class Int8Gemv {
 public:
  Int8Gemv(const Matmul& p, Arena& arena)
      : p_(p),
        lines_(CeilDiv(p.K, kInt8Block) * p.M),
        row_(arena.Take(kInt8Block)),
        a_(arena.Take<std::int32_t>(lines_ * kStride)),
        excess_(arena.Take<std::int32_t>(kPairsSaturate ? lines_ * kStride : 0)),
        line_info_(arena.Take<Line>(lines_)) {}

  void QuantizeRows() {
    for (Index line = 0; line < lines_; ++line) {
      const Index k = line / p_.M * kInt8Block, words = WordsInBlock(p_.K, k);
      WithType(p_.dtype, [&]<class T>(T) {
        const T* from = static_cast<const T*>(p_.a) + line % p_.M * p_.K;
        for (Index at = k; at < k + 4 * words; at += kLanes) {
          Store(row_ + at - k, Load(from + at, p_.K - at));
        }
      });
      HadamardRotate(row_, 4 * words);
      std::int8_t* to = reinterpret_cast<std::int8_t*>(a_ + line * kStride);
      line_info_[line] = {QuantizeRow(row_, 4 * words, to) * (1.0f / kRotation), 0, 0};
      if (kIsUnsigned) PrepareForUnsigned(line, words);
    }
  }

  void Multiply(Index column) { p_.steps ? MultiplyAs<true>(column) : MultiplyAs<false>(column); }

 private:
  static constexpr Index kStride = kBlockWords + 16, kBytesAhead = 2048;
  static constexpr int kMaxRows = kBlockRows;
  static constexpr bool kIsUnsigned = kUnsignedB || kHasAmx;  // B, to the vector instructions

  struct Line {  // a row's block
    float scale;
    std::int32_t offset, excess_count;
  };

  void PrepareForUnsigned(Index line, Index words) {
    std::int32_t *const a = a_ + line * kStride, *const list = excess_ + line * kStride;
    std::int32_t count = 0;
    Ints totals = {};
    for (Index w = 0; w < words; w += kLanes) {
      const Ints word = Read<Ints>(a + w), excess = Excess(word);
      totals = AddBytes(totals, word);
      if (!kPairsSaturate) continue;
      Write<std::int32_t>(a + w, word ^ excess);
      for (std::uint32_t lanes = NonzeroLanes(excess); lanes; lanes &= lanes - 1) {
        list[count++] = excess[__builtin_ctz(lanes)] | (w + __builtin_ctz(lanes));
      }
    }
    std::int32_t total = 0;
    SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) total += totals[i];
    line_info_[line].offset = 128 * total, line_info_[line].excess_count = count;
  }

  // Multiplies by one micro-panel, with the rows in equal groups. Each group prefetches its share
  // of the block that follows, or with one group, what is just ahead.
  template <bool kInt4>
  void MultiplyAs(Index column) {
    const Index groups = CeilDiv(p_.M, kMaxRows);
    for (Index k = 0; k < p_.K; k += kInt8Block) {
      const PackedPanel<kInt4> b(p_, column, k);
      const Index bytes = WordsInBlock(p_.K, k) * kInt8Panel * 4 >> kInt4;
      const char* const start = reinterpret_cast<const char*>(b.words);
      for (Index group = 0; group < groups; ++group) {
        const Index row = group * p_.M / groups, rows = (group + 1) * p_.M / groups - row;
        const char* ahead = start + (groups == 1 ? kBytesAhead : bytes + group * bytes / groups);
        MultiplyRows<kInt4, kMaxRows>(b, column, k, row, rows, ahead, groups);
      }
    }
  }

  template <bool kInt4, int kRows>
  void MultiplyRows(const PackedPanel<kInt4> b, Index column, Index k, Index row, Index rows,
                    const char* ahead, Index groups) {
    if constexpr (kRows > 1) {
      if (rows < kRows)
        return MultiplyRows<kInt4, kRows - 1>(b, column, k, row, rows, ahead, groups);
    }
    alignas(64) Ints sums[kRows][kInt8Vectors];
    const Index line = k / kInt8Block * p_.M + row;
    Int8Microkernel<kInt4, kRows>(a_ + line * kStride, b, WordsInBlock(p_.K, k), ahead, groups,
                                  sums);
    for (int r = 0; r < kRows; ++r) Epilogue(b, sums[r], column, k, row + r);
  }

  template <bool kInt4, int kRows>
  static __attribute__((noinline)) void Int8Microkernel(const std::int32_t* a, PackedPanel<kInt4> b,
                                                        Index words, const char* ahead,
                                                        Index groups,
                                                        Ints (&to)[kRows][kInt8Vectors]) {
    constexpr Index kPairBytes = 2 * kInt8Panel * 4 >> kInt4;
    const Index pace = CeilDiv(kPairBytes, groups);
    Ints sums[kRows][kInt8Vectors] = {};
    for (const std::int32_t* const end = a + words; a < end; a += kRotationWords) {
      _Pragma("GCC unroll 1") for (std::size_t pair = 0; pair < kRotationWords; pair += 2) {
        SUNFORMER_UNROLL for (Index at = 0; at < kPairBytes; at += 64) {
          if (at < pace) __builtin_prefetch(ahead + at, 0, 2);
        }
        ahead += pace;
        SUNFORMER_UNROLL for (std::size_t half = 0; half < 2; ++half) {
          const std::size_t w = (pair & (kRotationWords - 2)) | half;
          Ints right[kInt8Vectors];
          SUNFORMER_UNROLL for (int v = 0; v < kInt8Vectors; ++v) right[v] = AsOperand(b.At(w, v));
          SUNFORMER_UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints left = Ints{} + a[r * kStride + w];
            SUNFORMER_UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
              sums[r][v] = DotInt8(left, right[v], sums[r][v]);
            }
          }
        }
      }
      b.words += kRotationWords * kInt8Panel >> kInt4;
      if (kInt4) b.steps += kInt8Panel;
    }
    SUNFORMER_UNROLL for (int r = 0; r < kRows; ++r) {
      SUNFORMER_UNROLL for (int v = 0; v < kInt8Vectors; ++v) to[r][v] = sums[r][v];
    }
  }

  static SUNFORMER_INLINE Ints AsOperand(Ints word) {
    return kHasAmx ? word ^ std::int32_t(0x80808080) : word;
  }

  template <bool kInt4>
  SUNFORMER_INLINE void Epilogue(const PackedPanel<kInt4>& b, const Ints (&sums)[kInt8Vectors],
                                 Index column, Index k, Index row) const {
    const Index line = k / kInt8Block * p_.M + row;
    const Line info = line_info_[line];
    Ints exact[kInt8Vectors];
    SUNFORMER_UNROLL for (int v = 0; v < kInt8Vectors; ++v) exact[v] = sums[v] - info.offset;
    for (Index i = 0; kPairsSaturate && i < info.excess_count; ++i) {
      const std::int32_t entry = excess_[line * kStride + i];
      SUNFORMER_UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
        exact[v] = DotInt8(Ints{} + (entry & kExcessBytes), b.At(entry & 0xff, v), exact[v]);
      }
    }
    const float* scales = p_.b_scales + k / kInt8Block * RoundUp(p_.N, kPanel);
    float* const out = static_cast<float*>(p_.out) + row * p_.N;
    const float* const before = k ? out : p_.bias;
    SUNFORMER_UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
      const Index at = column + v * kLanes, count = p_.N - at;
      const Vec sum = __builtin_convertvector(exact[v], Vec),
                scale = Load(scales + at) * info.scale;
      Store(out + at, Fma(sum, scale, before ? Load(before + at, count) : Vec{}), count);
    }
  }

  const Matmul& p_;
  const Index lines_;  // each block's rows in turn
  float* const row_;
  std::int32_t *const a_, *const excess_;
  Line* const line_info_;
};

}  // namespace sunformer::SUNFORMER_ISA
