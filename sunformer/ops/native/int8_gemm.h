// The int8 GEMM (W8A8), in two passes.
//
// The first quantizes all of B into micro-panels, each as wide as the microkernel and as deep as B.
// In the second a task owns a tile of the result. It quantizes its rows of A as it packs them, so
// they go from memory to the second-level cache once and no further. A block of a micro-panel then
// stays in the first-level cache while A passes over it. Each block of sums is exact in int32. It
// is scaled, and added to the blocks before it or written out with the bias, while the next is
// being summed.
#pragma once

#include "packed_panels.h"
#include "quantize.h"

namespace sunformer::SUNFORMER_ISA {

inline constexpr Index kInt8Rows = kHasAmx ? kSquare : kBlockRows;

// Quantizes and packs the panel of B's columns from `first` on.
inline void PackPanel(const Int8Pack& p, Index first, Quantizer& quantizer) {
  const Index padded = RoundUp(p.b.lines, kPanel), end = Min(first + kPanel, p.b.lines);
  for (Index k = 0; k < p.b.depth; k += kInt8Block) {
    quantizer.Run(first, end, first + kPanel, k, [&](const Quantized& q) {
      std::int32_t* to = p.words + PackedOffset(p.b.depth, q.line, k);
      for (Index w = 0; w < q.count; ++w, to += kInt8Panel) {
        Write<std::int32_t>(to, Read<Bits>(q.words + w) ^ (kUnsignedB ? 0x80808080 : 0));
      }
      Store(p.scales + k / kInt8Block * padded + q.line, q.scales);
      if (!p.sums) return;
      float* sums = p.sums + q.line;
      Store(sums, k ? q.sums + Load(sums, end - q.line) : q.sums, end - q.line);
    });
  }
}

class Int8GemmTask {
 public:
  Int8GemmTask(const Matmul& p, Arena& arena)
      : p_(p),
        quantizer_({p.dtype, p.a, p.M, p.K, p.a_transposed, p.rotated}, arena),
        height_(RoundUp(RoundUp(p.row_tile, kInt8Rows), kLanes)),
        a_stride_(Min(RoundUp(p.K, kRotation), kInt8Block) / 4 | 16),  // an odd number of lines
        lines_(CeilDiv(p.depth_tile, kInt8Block) * height_),
        a_(arena.Take<std::int32_t>(lines_ * a_stride_)),
        scales_(arena.Take(lines_)),
        offsets_(arena.Take<std::int32_t>(lines_)),
        excess_(arena.Take<std::int32_t>(kPairsSaturate ? lines_ * a_stride_ : 0)),
        excess_counts_(arena.Take<std::int32_t>(lines_)),
        c_(arena.Take(height_ * (p.depth_tile < p.K ? p.column_tile : kInt8Panel))),
        unpacked_(arena.Take<std::int32_t>(p.steps ? kBlockWords * kInt8Panel : 0)) {}

  void Run(Index top, Index left) {
    [[maybe_unused]] const AmxScope unit;
    top_ = top, rows_ = Min(p_.row_tile, p_.M - top);
    const Index right = Min(left + p_.column_tile, p_.N);
    for (Index slice = 0; slice < p_.K; slice += p_.depth_tile) {
      const Index end = Min(slice + p_.depth_tile, p_.K);
      const auto line_of = [&](Index k) { return (k - slice) / kInt8Block * height_; };
      for (Index k = slice; k < end; k += kInt8Block) PackA(k, line_of(k));
      for (Index column = left; column < right; column += kInt8Panel) {
        float* c = c_ + (p_.depth_tile < p_.K ? (column - left) * height_ : 0);
        for (Index k = slice; k < end; k += kInt8Block) {
          if (k + kInt8Block < end) {
            PrefetchB(column, k + kInt8Block);
          } else if (column + kInt8Panel < right) {
            PrefetchB(column + kInt8Panel, slice);
          }
          const MicroPanel panel = {line_of(k), column, k, c};
          if (k + kInt8Block < p_.K) {
            MultiplyMicroPanel<float, false>(panel);
          } else {
            WithType(p_.out_dtype, [&]<class Out>(Out) { MultiplyMicroPanel<Out, true>(panel); });
          }
        }
      }
    }
  }

 private:
  static constexpr int kVectors = kInt8Vectors;

  struct MicroPanel {
    Index line;  // of A's first row, for this block
    Index column, k;
    float* c;  // the scaled sums of the blocks before
  };

  Index Words(Index k) const { return WordsInBlock(p_.K, k); }
  const std::int32_t* WordsOfB(Index column, Index k) const {
    if (!p_.steps) return PackedPanel<false>(p_, column, k).words;
    const PackedPanel<true> b(p_, column, k);
    for (Index w = 0, end = Words(k); w < end; ++w) {
      SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
        Write<std::int32_t>(unpacked_ + w * kInt8Panel + v * kLanes, b.At(w, v));
      }
    }
    return unpacked_;
  }
  void PrefetchB(Index column, Index k) {
    const Index halved = p_.steps != nullptr;
    prefetch_ = static_cast<const char*>(p_.b) + (PackedOffset(p_.K, column, k) * 4 >> halved);
    prefetch_end_ = prefetch_ + (Words(k) * kInt8Panel * 4 >> halved);
  }

  void PackA(Index k, Index first_line) {
    const Index padded = top_ + RoundUp(rows_, kInt8Rows);
    quantizer_.Run(top_, top_ + rows_, padded, k, [&](const Quantized& q) {
      const Index line = first_line + q.line - top_, stride = a_stride_;
      Store(scales_ + line, p_.rotated ? q.scales * (1.0f / kRotation) : q.scales);
      Write<std::int32_t>(offsets_ + line, q.totals * 128);
      if (kPairsSaturate) SplitExcess(q, line);
      for (Index w = 0; w < q.count; w += kLanes) {
        Vec square[kLanes];
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Read<Vec>(q.words + w + i);
        Transpose(square);
        std::int32_t* to = a_ + line * stride + w;
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i, to = Opaque(to + stride)) {
          Write<std::int32_t>(to, square[i]);
        }
      }
    });
  }

  // Moves what could saturate from the words to a list for each line.
  void SplitExcess(const Quantized& q, Index line) {
    std::uint32_t entries[kBlockWords], count = 0;  // a word's index, and above it its lanes
    for (std::uint32_t w = 0; w < q.count; ++w) {
      const std::uint32_t lanes = NonzeroLanes(Excess(Read<Ints>(q.words + w)));
      entries[count] = lanes << 8 | w;
      count += lanes != 0;
    }
    Write<std::int32_t>(excess_counts_ + line, Ints{});
    for (std::uint32_t i = 0; i < count; ++i) {
      const std::uint32_t w = entries[i] & 0xff;
      const Ints word = Read<Ints>(q.words + w), excess = Excess(word);
      Write<float>(q.words + w, word ^ excess);
      for (std::uint32_t lanes = entries[i] >> 8; lanes; lanes &= lanes - 1) {
        const Index lane = __builtin_ctz(lanes), at = line + lane;
        excess_[at * a_stride_ + excess_counts_[at]++] = excess[lane] | w;
      }
    }
  }

  // Multiplies all of the task's rows by one block of a micro-panel.
  template <class Out, bool kLast>
  __attribute__((noinline)) void MultiplyMicroPanel(const MicroPanel panel) {
    const Index words = Words(panel.k), N = p_.N, rows = rows_, a_stride = a_stride_;
    const Index columns = N - panel.column, corner = top_ * N + panel.column;
    const std::int32_t *a = a_ + panel.line * a_stride, *b = WordsOfB(panel.column, panel.k);
    const float* a_scales = scales_ + panel.line;
    const float* addend = kLast && p_.addend ? p_.addend + corner : nullptr;
    Out* const out = static_cast<Out*>(p_.out) + corner;

    Vec b_scales[kVectors], bias[kVectors];
    SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = panel.column + v * kLanes;
      b_scales[v] = Load(p_.b_scales + panel.k / kInt8Block * RoundUp(N, kPanel) + at);
      bias[v] = p_.bias && !panel.k ? Load(p_.bias + at, N - at) : Vec{};
    }

    // The next micro-panel, and the next lines of the result, are prefetched a few with each row.
    const char *prefetch = prefetch_, *const prefetch_end = prefetch_end_;
    const Index lines_each = CeilDiv(prefetch_end - prefetch, 64 * rows);
    alignas(64) std::int32_t sums[kInt8Rows * kInt8Panel];
    const auto finish = [&]<bool kWhole>(Index row, Index end) SUNFORMER_LAMBDA {
      for (const std::int32_t* from = sums + row % kInt8Rows * kInt8Panel; row < end; ++row) {
        for (Index n = lines_each; n; --n, prefetch += 64) __builtin_prefetch(prefetch, 0, 2);
        Ints exact[kVectors];
        SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v, from += kLanes) {
          exact[v] = Read<Ints>(from);
        }
        if (kUnsignedB) Correct(exact, panel.line + row, b);
        SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Index at = row * N + v * kLanes, count = kWhole ? kLanes : columns - v * kLanes;
          float* c = panel.c + row * kInt8Panel + v * kLanes;
          const Vec scale = b_scales[v] * a_scales[row], before = panel.k ? Load(c) : bias[v];
          const Vec sum = Fma(__builtin_convertvector(exact[v], Vec), scale, before);
          if (!kLast) {
            Store(c, sum);
            continue;
          }
          if (v * kLanes * sizeof(Out) % 64 == 0) __builtin_prefetch(out + at + kInt8Panel, 0, 2);
          Store(out + at, addend ? sum + Load(addend + at, count) : sum, count);
        }
      }
    };
    Index done = 0;
    const auto finish_to = [&](Index end) SUNFORMER_LAMBDA {
      columns >= kInt8Panel ? finish.template operator()<true>(done, end)
                            : finish.template operator()<false>(done, end);
      done = end;
    };

    const Index rows_each = CeilDiv(kInt8Rows * kTileSide, words);
    for (Index row = 0; row < rows; row += kInt8Rows, a += kInt8Rows * a_stride) {
      if constexpr (kHasAmx) {
        AmxMicrokernel<4, false>(a, a_stride, b, words, sums,
                                 [&]() SUNFORMER_LAMBDA { finish_to(Min(done + rows_each, row)); });
      } else {
        Int8Microkernel(a, a_stride, b, words, sums);
        finish_to(Min(row + kInt8Rows, rows));
      }
    }
    if (kHasAmx) finish_to(rows);
    prefetch_ = prefetch_end;
  }

  static __attribute__((noinline)) void Int8Microkernel(const std::int32_t* a, Index a_stride,
                                                        const std::int32_t* b, Index words,
                                                        std::int32_t* to) {
    Ints sums[kBlockRows][kVectors] = {};
    _Pragma("GCC unroll 4") for (Index w = 0; w < words; ++w, b += kInt8Panel) {
      Ints right[kVectors];
      SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = Read<Ints>(b + v * kLanes);
      SUNFORMER_UNROLL for (int r = 0; r < kBlockRows; ++r) {
        const Ints left = Ints{} + a[r * a_stride + w];
        SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = DotInt8(left, right[v], sums[r][v]);
        }
      }
    }
    SUNFORMER_UNROLL for (int r = 0; r < kBlockRows; ++r) {
      SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v, to += kLanes) {
        Write<std::int32_t>(to, sums[r][v]);
      }
    }
  }

  // Takes off what B's offset added, and adds what was split from A.
  SUNFORMER_INLINE void Correct(Ints (&sums)[kVectors], Index line, const std::int32_t* b) const {
    SUNFORMER_UNROLL for (Ints& sum : sums) sum -= offsets_[line];
    for (Index i = 0; kPairsSaturate && i < excess_counts_[line]; ++i) {
      const std::int32_t entry = excess_[line * a_stride_ + i];
      const std::int32_t* right = b + (entry & 0xff) * kInt8Panel;
      SUNFORMER_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] = DotInt8(Ints{} + (entry & kExcessBytes), Read<Ints>(right + v * kLanes), sums[v]);
      }
    }
  }

  const Matmul& p_;
  Quantizer quantizer_;
  const Index height_, a_stride_, lines_;  // A's slice has `height_` lines for each block
  std::int32_t* const a_;
  float* const scales_;
  std::int32_t *const offsets_, *const excess_, *const excess_counts_;
  float* const c_;
  std::int32_t* const unpacked_;
  Index top_ = 0, rows_ = 0;
  const char *prefetch_ = nullptr, *prefetch_end_ = nullptr;
};

}  // namespace sunformer::SUNFORMER_ISA
