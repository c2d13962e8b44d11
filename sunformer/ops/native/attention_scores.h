// Attention scores of a strip of queries against a panel of keys: q k^T, softcap, bias, mask and
// dropout.
//
// Both passes get their scores here, so the backward pass recomputes the very same bits. A block
// of scores is (kStrip, kPanel) with keys along the lanes: masks and biases are then read as they
// lie in memory, and no result has to be transposed.
#pragma once

#include "pack.h"
#include "vector_math.h"

namespace sunformer::SUNFORMER_ISA {

inline constexpr Index kBlock = kStrip * kPanel;

// Returns what the softmax subtracts from a row's scores: its maximum, or 0 if it sees nothing,
// since -inf - -inf would be NaN.
SUNFORMER_INLINE Vec SafeMax(Vec peak) { return peak == -kInfinity ? Vec{} : peak; }

// The attention mask of one block: a bit for each query of a strip and key of a panel. Causality,
// sliding windows, segments, explicit masks and the ends of the arrays all come down to this.
struct BlockMask {
  std::uint64_t keys[kStrip];
  Index query, key;  // the first of each
  Index begin, end;  // columns outside these multiples of kStrip are hidden, and never computed
  bool full;         // nothing is hidden

  bool empty() const { return begin == end; }
};

// Computes the masks, scores and dropout of one query head of one example.
class Scorer {
 public:
  Scorer(const Attention& a, Index example, Index head)
      : a_(a),
        example_(example),
        head_(head),
        shift_(Index{a.offsets[2 * example]} - a.offsets[2 * example + 1]),
        first_mask_row_(a.mask_runs ? (example * a.mask.example + head * a.mask.head) / a.S : 0) {}

  // By position alone, a query sees the keys in [FirstKey, EndKey).
  Index FirstKey(Index query) const { return Clamp(query + shift_ - a_.behind, 0, a_.S); }
  Index EndKey(Index query) const { return Clamp(query + shift_ + a_.ahead + 1, 0, a_.S); }

  template <class T>
  T* At(const Broadcast<T>& x, Index query, Index key) const {
    return x.data + example_ * x.example + head_ * x.head + query * x.query + key * x.key;
  }

  // Fills `mask` for the strip that starts at `query` and the panel that starts at `key`.
  void BuildMask(Index query, Index key, BlockMask& mask) const {
    const Index rows = Clamp(a_.T - query, 0, kStrip);
    mask.query = query;
    mask.key = key;
    mask.begin = mask.end = 0;
    if (rows == 0 || EndKey(query + rows - 1) <= key || FirstKey(query) >= key + kPanel) return;

    const bool inside = FirstKey(query + rows - 1) <= key && EndKey(query) >= key + kPanel;
    for (Index r = 0; r < kStrip; ++r) mask.keys[r] = r < rows ? ~std::uint64_t{0} : 0;
    for (Index r = 0; r < rows && !inside; ++r) {
      mask.keys[r] = LowBits(EndKey(query + r) - key) & ~LowBits(FirstKey(query + r) - key);
    }
    if (a_.q_segments) HideOtherSegments(rows, mask);
    if (a_.mask.data) HideMasked(rows, mask);

    std::uint64_t any = 0, all = ~any;
    for (std::uint64_t keys : mask.keys) any |= keys, all &= keys;
    mask.full = ~all == 0;
    if (any) {
      mask.begin = __builtin_ctzll(any) / kStrip * kStrip;
      mask.end = RoundUp(kPanel - __builtin_clzll(any), kStrip);
    }
  }

  // Fills the visible columns of `scores`, with -inf for hidden keys. Under a softcap,
  // `softcap_grads` gets its derivative. `queries` is in the Left packing and `keys` in the
  // Transposed one.
  template <class T>
  void Score(const BlockMask& mask, const Packing<T>& packing, const float* queries,
             const float* keys, float* scores, float* softcap_grads, Prefetcher& prefetcher) const {
    const float cap = a_.softcap;
    Gemm<Format<T>>(GemmOverHead(mask, packing, queries, keys, scores),
                    cap ? a_.scale / cap : a_.scale, prefetcher);
    if (cap) {
      Rewrite(mask, scores, [&](Vec x, Index r, Index c) {
        const Vec squashed = Tanh(x);
        Store(softcap_grads + r * kPanel + c, 1.0f - squashed * squashed);
        return squashed * cap;
      });
    }
    if (a_.bias.data) {
      const Broadcast<const float> bias = a_.bias;
      const float* corner = At(bias, mask.query, mask.key);
      const Index rows = a_.T - mask.query, columns = a_.S - mask.key;
      Rewrite(mask, scores, [&](Vec x, Index r, Index c) {
        if (r >= rows) return x;
        const float* row = corner + r * bias.query;
        return x + (bias.key ? Load(row + c, columns - c) : Splat(*row));
      });
    }
    if (!mask.full) {
      const Bits lane = (Bits{} + 1) << LaneIndex();
      Rewrite(mask, scores, [&](Vec x, Index r, Index c) {
        return (lane & std::uint32_t(mask.keys[r] >> c)) != 0 ? x : Splat(-kInfinity);
      });
    }
  }

  // Fills the visible columns of `factors` with dropout's factor: 0, or 1 / (1 - rate).
  void Dropout(const BlockMask& mask, float* factors) const {
    const std::uint32_t seed = a_.seeds[example_ * a_.H + head_], drop_below = a_.drop_below;
    const std::uint32_t query = a_.offsets[2 * example_] + mask.query;
    const Bits keys = LaneIndex() + std::uint32_t(a_.offsets[2 * example_ + 1] + mask.key);
    const Vec keep_scale = Splat(a_.keep_scale);
    std::uint32_t streams[kStrip];
    for (std::uint32_t r = 0; r < kStrip; ++r) streams[r] = RandomBits(seed, query + r);
    Rewrite(mask, factors, [&](Vec, Index r, Index c) {
      return RandomBits(streams[r], keys + std::uint32_t(c)) < drop_below ? Vec{} : keep_scale;
    });
  }

  // Describes strip x panel, summed over the head size, for the visible columns.
  template <class T>
  static GemmArgs GemmOverHead(const BlockMask& mask, const Packing<T>& packing, const float* strip,
                               const float* panel, float* block) {
    return {.rows = kStrip,
            .columns = mask.end - mask.begin,
            .depth = packing.depth,
            .a = strip,
            .a_row = packing.along,
            .a_depth = 1,
            .b = panel + mask.begin,
            .b_depth = kPanel,
            .c = block + mask.begin,
            .c_row = kPanel};
  }

  // Describes a block of words times a panel in the Right packing, summed over the visible keys.
  template <class T>
  static GemmArgs GemmOverKeys(const BlockMask& mask, const Packing<T>& packing, const float* block,
                               const float* panel, float* strip) {
    const Index first = mask.begin / packing.kPerWord;
    return {.rows = kStrip,
            .columns = packing.width,
            .depth = mask.end / packing.kPerWord - first,
            .a = block + first,
            .a_row = kPanel / packing.kPerWord,
            .a_depth = 1,
            .b = panel + first * packing.width,
            .b_depth = packing.width,
            .c = strip,
            .c_row = packing.width};
  }

 private:
  static std::uint64_t LowBits(Index count) {
    return count >= kPanel ? ~std::uint64_t{0} : (std::uint64_t{1} << Max(count, 0)) - 1;
  }

  // Packs kPanel bytes that are 0 or 1 into bits. The multiplication gathers 8 in its top byte.
  static std::uint64_t BytesToBits(const std::uint8_t* bytes) {
    std::uint64_t bits = 0;
    SUNFORMER_UNROLL for (int c = 0; c < kPanel; c += 8) {
      bits |= Read<std::uint64_t>(bytes + c) * 0x0102040810204080 >> 56 << c;
    }
    return bits;
  }

  template <class Function>
  static SUNFORMER_INLINE void Rewrite(const BlockMask& mask, float* block, Function function) {
    for (Index c = mask.begin, end = mask.end; c < end; c += kLanes) {
      for (Index r = 0; r < kStrip; ++r) {
        Store(block + r * kPanel + c, function(Load(block + r * kPanel + c), r, c));
      }
    }
  }

  void HideOtherSegments(Index rows, BlockMask& mask) const {
    const std::int32_t* queries = a_.q_segments + example_ * a_.T + mask.query;
    const std::int32_t* keys = a_.k_segments + example_ * a_.S + mask.key;
    const Index columns = Min(kPanel, a_.S - mask.key);
    std::uint64_t same = 0;
    for (Index r = 0; r < rows; ++r) {
      if (r == 0 || queries[r] != queries[r - 1]) {
        std::uint8_t bytes[kPanel] = {};
        for (Index c = 0; c < columns; ++c) bytes[c] = keys[c] == queries[r];
        same = BytesToBits(bytes);
      }
      mask.keys[r] &= same;
    }
  }

  void HideMasked(Index rows, BlockMask& mask) const {
    const Index columns = a_.S - mask.key;
    const KeyRun* runs = a_.mask_runs ? a_.mask_runs + first_mask_row_ + mask.query : nullptr;
    std::uint64_t shown = 0;
    for (Index r = 0; r < rows; ++r) {
      if (r == 0 || a_.mask.query) {
        const std::uint8_t* row = At(a_.mask, mask.query + r, mask.key);
        if (runs && runs[r].first >= 0) {
          shown = LowBits(runs[r].end - mask.key) & ~LowBits(runs[r].first - mask.key);
        } else if (!a_.mask.key) {
          shown = LowBits(*row ? kPanel : 0);
        } else if (columns >= kPanel) {
          shown = BytesToBits(row);
        } else {
          std::uint8_t padded[kPanel] = {};
          std::memcpy(padded, row, columns);
          shown = BytesToBits(padded);
        }
      }
      mask.keys[r] &= shown;
    }
  }

  const Attention& a_;
  const Index example_, head_;
  const Index shift_;  // query i is at the position of key i + shift_
  const Index first_mask_row_;
};

}  // namespace sunformer::SUNFORMER_ISA
