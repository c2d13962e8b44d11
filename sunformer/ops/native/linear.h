// A linear layer's three products, on attention's micro-kernel, for operands stored either way.
//
// A task owns a tile of the result, and goes through the depth in slices. A slice of A is packed
// once and stays in the second-level cache. B is packed a panel of 64 columns at a time, as
// ribbons one block wide, and a ribbon stays in the first-level cache while A passes over it. Sums
// wait in scratch memory between slices. Tasks share nothing, so there is no barrier.
#pragma once

#include "pack.h"

namespace sunformer::SUNFORMER_ISA {

template <class T>
class LinearTask {
 public:
  LinearTask(const Linear& p, Arena& arena)
      : p_(p),
        a_stride_(p.depth_tile / kPerWord + 16),  // an odd number of cache lines
        height_(RoundUp(p.row_tile, kRows)),
        panel_floats_(p.depth_tile < p.K ? height_ * kPanel : 0),
        a_(arena.Take(RoundUp(height_, kLanes) * a_stride_)),
        b_(arena.Take(p.depth_tile / kPerWord * kPanel)),
        c_(arena.Take(height_ * (panel_floats_ ? p.column_tile : kPanel))) {}

  void Run(Index row, Index first_column) {
    const Index end_column = Min(first_column + p_.column_tile, p_.N);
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

        Index lines = 0;
        if (column + kPanel < end_column) {
          lines += Announce(PanelOfB(column + kPanel, k));
        } else if (!last) {
          lines += Announce(PanelOfB(first_column, k + p_.depth_tile));
          lines += Announce(SliceOfA(row, k + p_.depth_tile));
        }
        WithType(p_.out_dtype, [&]<class Out>(Out) {
          const Rows<Out> out = Part<Out>(p_.out, p_.M, p_.N, row, p_.row_tile, column, kPanel);
          if (last) lines += Announce(out);
          k ? MultiplyPanel<true>(rows, columns, words, c, lines)
            : MultiplyPanel<false>(rows, columns, words, c, lines);
          if (last) Finish(c, rows, out, row, column);
        });
      }
    }
  }

 private:
  using F = Format<T>;
  using Source = Rows<const T>;
  static constexpr Index kPerWord = F::kPerWord, kRows = kOnTiles<F> ? kSquare : kBlockRows;
  static constexpr Index kRibbon = kOnTiles<F> ? kSquare : kBlockVectors * kLanes;
  static_assert(kPanel % kRibbon == 0);

  // A rectangle of a row-major matrix, cut short at its edges.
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

  template <class Element>
  Index Announce(Rows<Element> rows) {
    next_.Announce(rows);
    return rows.count * CeilDiv(rows.size * sizeof(Element), 64);
  }

  // A vector from a source seen as a matrix of words. The depth runs along its rows, or down them.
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

  // Copies `height` x `width` words of a source to place(row, word), in squares, padded with zeros.
  template <bool kAlong, bool kTranspose, class Place>
  static void Pack(Source from, Index height, Index width, Place place) {
    const Index whole_rows = from.count / (kAlong ? 1 : kPerWord);
    const Index whole_words = from.size / (kAlong ? kPerWord : 1);
    const auto copy = [&]<bool kWhole>(Index row, Index word) SUNFORMER_LAMBDA {
      Vec square[kLanes];
      SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = Words<kAlong, kWhole>(from, row + i, word);
      }
      if (kTranspose) Transpose(square);
      SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
        Store(kTranspose ? place(word + i, row) : place(row + i, word), square[i]);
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
    const auto place = [a = a_, stride = a_stride_](Index row, Index w) {
      return a + row * stride + w;
    };
    p_.a_transposed ? Pack<false, true>(from, words, rows, place)
                    : Pack<true, false>(from, rows, words, place);
  }

  void PackB(Source from, Index columns, Index words) {
    const auto place = [b = b_, depth = RoundUp(words, kLanes)](Index w, Index column) {
      return b + InRibbons(depth, w, column);
    };
    p_.b_transposed ? Pack<true, true>(from, RoundUp(columns, kRibbon), words, place)
                    : Pack<false, false>(from, words, RoundUp(columns, kRibbon), place);
  }

  static SUNFORMER_INLINE Index InRibbons(Index height, Index row, Index column) {
    return (column & -kRibbon) * height + row * kRibbon + (column & (kRibbon - 1));
  }

  void SumB(Index first_column, Index columns, Index words, bool add) const {
    const Vec rows[] = {Splat(1), Splat(1)}, ones = F::Across(rows);
    for (Index column = 0; column < columns; column += kLanes) {
      const float* b = b_ + InRibbons(RoundUp(words, kLanes), 0, column);
      float* to = p_.b_sums + first_column + column;
      Vec sum = {};
      for (Index w = 0; w < words; ++w) sum = F::MultiplyAdd(ones, Load(b + w * kRibbon), sum);
      Store(to, add ? sum + Load(to, columns - column) : sum, columns - column);
    }
  }

  // The `lines` that were announced are fetched a few before each block, so that none is waited
  // for.
  template <bool kAdd>
  __attribute__((noinline)) void MultiplyPanel(Index rows, Index columns, Index words, float* c,
                                               Index lines) {
    const Index each = CeilDiv(lines, rows / kRows * CeilDiv(columns, kRibbon));
    for (Index column = 0; column < columns; column += kRibbon) {
      const float* b = b_ + column * RoundUp(words, kLanes);
      const Product ribbon = {rows,    kRibbon,           words,  a_, a_stride_, 1, b,
                              kRibbon, c + column * rows, kRibbon};
      for (Index row = 0; row < rows; row += kRows) {
        if constexpr (kOnTiles<F>) {
          MultiplySquare<2, kAdd>(a_ + row * a_stride_, a_stride_, b, words,
                                  ribbon.c + row * kRibbon,
                                  [&, few = CeilDiv(each * kTileSide, words)] { next_.Fetch(few); });
        } else {
          next_.Fetch(each);
          MultiplyBlock<F, kAdd, kRows, kBlockVectors>(ribbon, row, 0, 1, nothing_);
        }
      }
    }
  }

  template <class Out>
  void Finish(const float* c, Index height, Rows<Out> out, Index top, Index left) const {
    const float* bias = p_.bias ? p_.bias + left : nullptr;
    for (Index row = 0; row < out.count; ++row) {
      const float* addend = p_.addend ? p_.addend + (top + row) * p_.N + left : nullptr;
      EachVector(0, out.size, [&](Index at, Index count) SUNFORMER_LAMBDA {
        Vec sum = Load(c + InRibbons(height, row, at));
        if (bias) sum += Load(bias + at, count);
        if (addend) sum += Load(addend + at, count);
        Store(out[row] + at, sum, count);
      });
    }
  }

  const Linear& p_;
  const Index a_stride_, height_, panel_floats_;
  float *const a_, *const b_, *const c_;
  Lookahead next_, nothing_;
};

}  // namespace sunformer::SUNFORMER_ISA
