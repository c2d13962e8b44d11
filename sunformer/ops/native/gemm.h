// The GEMM of a linear layer's three matmuls, with cache blocking, for operands stored either way.
//
// A task owns a tile of the result, and goes through the depth in slices. A slice of A is packed
// once and stays in the second-level cache. B is packed a panel of 64 columns at a time, as
// micro-panels as wide as the microkernel, and a micro-panel stays in the first-level cache while A
// passes over it. Sums wait in scratch memory between slices. Tasks share nothing, so there is no
// barrier.
#pragma once

#include "pack.h"

namespace sunformer::SUNFORMER_ISA {

template <class T>
class GemmTask {
 public:
  GemmTask(const Matmul& p, Arena& arena)
      : p_(p),
        a_stride_(p.depth_tile / kPerWord + 16),  // an odd number of cache lines
        height_(RoundUp(p.row_tile, kRows)),
        panel_floats_(p.depth_tile < p.K ? height_ * kPanel : 0),
        a_(arena.Take(RoundUp(height_, kLanes) * a_stride_)),
        b_(arena.Take(p.depth_tile / kPerWord * kPanel)),
        c_(arena.Take(panel_floats_ ? height_ * p.column_tile : kRows * kMicroPanel)) {}

  void Run(Index row, Index first_column) {
    const Index wanted = p_.lower ? Min(row + p_.row_tile, p_.N) : p_.N;
    const Index end_column = Min(first_column + p_.column_tile, wanted);
    const Index rows = RoundUp(Min(p_.row_tile, p_.M - row), kRows);
    for (Index k = 0; k < p_.K; k += p_.depth_tile) {
      const Index words = CeilDiv(Min(p_.depth_tile, p_.K - k), kPerWord);
      const bool last = k + p_.depth_tile >= p_.K;
      PackA(SliceOfA(row, k), rows, words);
      float* c = c_;
      for (Index column = first_column; column < end_column; column += kPanel, c += panel_floats_) {
        const Index columns = Min(kPanel, end_column - column);
        PackB(PanelOfB(column, k), columns, words);
        if (p_.b_sums && row == 0) SumB(column, columns, words, k > 0);

        if (column + kPanel < end_column) {
          prefetcher_.Enqueue(PanelOfB(column + kPanel, k));
        } else if (!last) {
          prefetcher_.Enqueue(PanelOfB(first_column, k + p_.depth_tile));
        }
        if (!last)
          prefetcher_.Enqueue(ShareOf(SliceOfA(row, k + p_.depth_tile), column, end_column));
        WithType(p_.out_dtype, [&]<class Out>(Out) {
          if (last)
            prefetcher_.Enqueue(Part<Out>(p_.out, p_.M, p_.N, row, p_.row_tile, column, kPanel));
        });
        const Panel panel = {row, column, rows, columns, words, c, last};
        k ? MultiplyPanel<true>(panel) : MultiplyPanel<false>(panel);
      }
    }
  }

 private:
  using F = Format<T>;
  using Source = Rows<const T>;
  static constexpr Index kPerWord = F::kPerWord, kRows = kOnAmx<F> ? kSquare : kBlockRows;
  static constexpr Index kMicroPanel = kOnAmx<F> ? kSquare : kBlockVectors * kLanes;
  static_assert(kPanel % kMicroPanel == 0);

  // Returns a rectangle of a row-major matrix, cut short at its edges.
  template <class Element, class Void>
  static Rows<Element> Part(Void* data, Index height, Index width, Index top, Index rows,
                            Index left, Index columns) {
    return {static_cast<Element*>(data) + top * width + left, Min(rows, height - top),
            Min(columns, width - left), width};
  }
  Source SliceOfA(Index row, Index k) const {
    return p_.a_transposed ? Part<const T>(p_.a, p_.K, p_.M, k, p_.depth_tile, row, p_.row_tile)
                           : Part<const T>(p_.a, p_.M, p_.K, row, p_.row_tile, k, p_.depth_tile);
  }
  Source PanelOfB(Index column, Index k) const {
    return p_.b_transposed ? Part<const T>(p_.b, p_.N, p_.K, column, kPanel, k, p_.depth_tile)
                           : Part<const T>(p_.b, p_.K, p_.N, k, p_.depth_tile, column, kPanel);
  }

  // Returns the part of A's next slice to prefetch. The last few panels of a slice each take one.
  static Source ShareOf(Source from, Index column, Index end_column) {
    constexpr Index kParts = 4;
    const Index part = (end_column - 1 - column) / kPanel, each = CeilDiv(from.count, kParts);
    const Index count = part < kParts ? Min(each, from.count - part * each) : 0;
    return {count > 0 ? from[part * each] : from.data, count, from.size, from.stride};
  }

  // Loads a vector from a source seen as a matrix of words. The depth runs along its rows, or down
  // them.
  template <bool kAlong, bool kWhole>
  static SUNFORMER_INLINE Vec Words(Source from, Index row, Index word) {
    if constexpr (kAlong) {
      if (!kWhole && row >= from.count) return Vec{};
      const Index left = kWhole ? kLanes * kPerWord : from.size - word * kPerWord;
      return F::LoadAlong(from[row] + word * kPerWord, left);
    } else {
      Vec rows[kPerWord];
      SUNFORMER_UNROLL for (Index i = 0; i < kPerWord; ++i) {
        const Index at = row * kPerWord + i, left = kWhole ? kLanes : from.size - word;
        rows[i] = kWhole || at < from.count ? Load(from[at] + word, left) : Vec{};
      }
      return F::Across(rows);
    }
  }

  // Copies `height` x `width` words of a source to address(row, word), in squares, padded with
  // zeros.
  template <bool kAlong, bool kTranspose, class Address>
  static void Pack(Source from, Index height, Index width, Address address) {
    const Index whole_rows = from.count / (kAlong ? 1 : kPerWord);
    const Index whole_words = from.size / (kAlong ? kPerWord : 1);
    const auto copy = [&]<bool kWhole>(Index row, Index word) SUNFORMER_LAMBDA {
      Vec square[kLanes];
      SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = Words<kAlong, kWhole>(from, row + i, word);
      }
      if (kTranspose) Transpose(square);
      SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
        Store(kTranspose ? address(word + i, row) : address(row + i, word), square[i]);
      }
    };
    for (Index row = 0; row < height; row += kLanes) {
      Index word = 0;
      for (; row + kLanes <= whole_rows && word + kLanes <= whole_words; word += kLanes) {
        copy.template operator()<true>(row, word);
      }
      for (; word < width; word += kLanes) copy.template operator()<false>(row, word);
    }
  }

  void PackA(Source from, Index rows, Index words) {
    const auto address = [a = a_, stride = a_stride_](Index row, Index w) {
      return a + row * stride + w;
    };
    p_.a_transposed ? Pack<false, true>(from, words, rows, address)
                    : Pack<true, false>(from, rows, words, address);
  }

  void PackB(Source from, Index columns, Index words) {
    const auto address = [b = b_, depth = RoundUp(words, kLanes)](Index w, Index column) {
      return b + PackedOffset(depth, w, column);
    };
    p_.b_transposed ? Pack<true, true>(from, RoundUp(columns, kMicroPanel), words, address)
                    : Pack<false, false>(from, words, RoundUp(columns, kMicroPanel), address);
  }

  static SUNFORMER_INLINE Index PackedOffset(Index height, Index row, Index column) {
    return (column & -kMicroPanel) * height + row * kMicroPanel + (column & (kMicroPanel - 1));
  }

  void SumB(Index first_column, Index columns, Index words, bool add) const {
    const Vec rows[] = {Splat(1), Splat(1)}, ones = F::Across(rows);
    for (Index column = 0; column < columns; column += kLanes) {
      const float* b = b_ + PackedOffset(RoundUp(words, kLanes), 0, column);
      float* to = p_.b_sums + first_column + column;
      Vec sum = {};
      for (Index w = 0; w < words; ++w) sum = F::MultiplyAdd(ones, Load(b + w * kMicroPanel), sum);
      Store(to, add ? sum + Load(to, columns - column) : sum, columns - column);
    }
  }

  struct Panel {
    Index top, left, rows, columns, words;
    float* c;
    bool last;  // of the slices
  };

  template <bool kAdd>
  __attribute__((noinline)) void MultiplyPanel(const Panel panel) {
    const Index words = panel.words;
    for (Index column = 0; column < panel.columns; column += kMicroPanel) {
      const float* b = b_ + column * RoundUp(words, kLanes);
      const Index above_diagonal = p_.lower ? Max(panel.left + column - panel.top, 0) : 0;
      for (Index row = above_diagonal / kRows * kRows; row < panel.rows; row += kRows) {
        const float* a = a_ + row * a_stride_;
        float* c = panel_floats_ ? panel.c + column * panel.rows + row * kMicroPanel : c_;
        if constexpr (kOnAmx<F>) {
          AmxMicrokernel<2, kAdd>(a, a_stride_, b, words, c, [&] { prefetcher_.Fetch(8); });
        } else {
          const GemmArgs block = {kRows, kMicroPanel, words,       a, a_stride_,
                                  1,     b,           kMicroPanel, c, kMicroPanel};
          Microkernel<F, kAdd, kRows, kBlockVectors, 1>(block, 0, 0, 1, prefetcher_);
        }
        if (!panel.last) continue;
        const Index rows = Min(kRows, Min(p_.row_tile, p_.M - panel.top) - row);
        WithType(p_.out_dtype, [&]<class Out>(Out) {
          Epilogue<Out>(c, panel.top + row, rows, panel.left + column);
        });
      }
    }
  }

  template <class Out>
  SUNFORMER_INLINE void Epilogue(const float* c, Index top, Index rows, Index left) const {
    const Index N = p_.N;
    const float *bias = p_.bias, *addend = p_.addend;
    Out* const out = static_cast<Out*>(p_.out);
    const auto write = [&](Index columns) SUNFORMER_LAMBDA {
      for (Index at = top * N + left; at < (top + rows) * N; at += N, c += kMicroPanel) {
        SUNFORMER_UNROLL for (Index v = 0; v < kMicroPanel; v += kLanes) {
          Vec sum = Load(c + v);
          if (bias) sum += Load(bias + left + v, columns - v);
          if (addend) sum += Load(addend + at + v, columns - v);
          Store(out + at + v, sum, columns - v);
        }
      }
    };
    left + kMicroPanel <= N ? write(kMicroPanel) : write(N - left);
  }

  const Matmul& p_;
  const Index a_stride_, height_, panel_floats_;
  float *const a_, *const b_, *const c_;
  Prefetcher prefetcher_;
};

}  // namespace sunformer::SUNFORMER_ISA
