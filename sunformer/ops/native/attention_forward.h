// Flash attention's forward pass. A task owns one tile of one head's queries, and walks over tiles
// of keys. Under GQA, H / K query heads read the same key head.
//
// A tile of keys and values is packed once and serves every strip of the task from fast memory.
// With one key tile (coarse fusion) each strip takes a plain softmax. With several (fine fusion) it
// takes an online softmax: it keeps a running maximum and sum, and rescales its outputs when the
// maximum grows.
#pragma once

#include "attention_scores.h"

namespace sunformer::SUNFORMER_ISA {

// The queries that a forward task owns.
struct QueryTile {
  const Attention& a;
  const Index task, example, head, query, rows;
  const Scorer scorer;

  static Index Count(const Attention& a) { return a.B * a.H * CeilDiv(a.T, a.query_tile); }

  // Tasks start with the last queries, which under causality have the most work.
  QueryTile(const Attention& a, Index task)
      : a(a),
        task(task),
        example(task / a.H % a.B),
        head(task % a.H),
        query((Count(a) - 1 - task) / (a.B * a.H) * a.query_tile),
        rows(Min(a.query_tile, a.T - query)),
        scorer(a, example, head) {}

  // Key tiles start at fixed multiples, so a row's result does not depend on its task.
  Index FirstKey() const { return scorer.FirstKey(query) / a.key_tile * a.key_tile; }
  Index EndKey() const { return scorer.EndKey(query + rows - 1); }

  template <class T, class Void>
  Rows<T> Queries(Void* array) const {
    return HeadRows<T>(array, a.T, a.H, a.E, example, head, query, rows);
  }
  template <class T>
  Rows<const T> Keys(const void* array, Index key, Index count) const {
    return HeadRows<const T>(array, a.S, a.K, a.E, example, head / (a.H / a.K), key, count);
  }
};

template <class T>
class Forward {
  using F = Format<T>;

 public:
  static Index Tasks(const Attention& a) { return QueryTile::Count(a); }

  Forward(const Attention& a, Index task, Arena& arena)
      : a_(a),
        tile_(a, task),
        packing_(a.E),
        queries_(arena.Take(a.query_tile * packing_.along)),
        outputs_(arena.Take(a.query_tile * packing_.width)),
        row_max_(arena.Take(a.query_tile)),
        row_sum_(arena.Take(a.query_tile)),
        keys_(arena.Take(a.key_tile * packing_.along)),
        values_(arena.Take(a.key_tile * packing_.width / F::kPerWord)),
        scores_(arena.Take(a.key_tile * kStrip)),
        weights_(arena.Take(kBlock)),
        factors_(arena.Take(kBlock)),
        masks_(arena.Take<BlockMask>(a.key_tile / kPanel)),
        packed_(arena.Take<bool>(a.key_tile / kPanel)) {}

  void Run(bool more) {
    const Index padded = RoundUp(tile_.rows, kStrip);
    packing_.Left(tile_.Queries<const T>(a_.q), padded, queries_);
    Zero(outputs_, padded * packing_.width);
    Zero(row_sum_, padded);
    for (Index r = 0; r < padded; ++r) row_max_[r] = -kInfinity;

    for (Index key = tile_.FirstKey(), end = tile_.EndKey(); key < end; key += a_.key_tile) {
      if (key + a_.key_tile < end) {
        PrefetchKeys(tile_, key + a_.key_tile);
      } else {
        if (more) PrefetchTask(QueryTile(a_, tile_.task + 1));
        prefetcher_.Enqueue(tile_.Queries<T>(a_.out));
      }
      const Index panels = CeilDiv(Min(a_.key_tile, end - key), kPanel);
      std::memset(packed_, 0, panels);
      for (Index row = 0; row < tile_.rows; row += kStrip) {
        if (ScoreStrip(row, key, panels)) AddValues(row, panels);
      }
    }

    packing_.Unpack(outputs_, tile_.Queries<T>(a_.out),
                    [&](Index r) { return row_sum_[r] == 0 ? 0 : 1 / row_sum_[r]; });
    const Index at = (tile_.example * a_.H + tile_.head) * a_.T + tile_.query;
    for (Index r = 0; r < tile_.rows; ++r) {
      a_.peak[at + r] = row_max_[r];
      a_.logsum[at + r] = row_sum_[r] == 0 ? 0 : __builtin_logf(row_sum_[r]);
    }
  }

 private:
  void PrefetchKeys(const QueryTile& tile, Index key) {
    const Index count = Min(a_.key_tile, tile.EndKey() - key);
    prefetcher_.Enqueue(tile.Keys<T>(a_.v, key, count));
    prefetcher_.Enqueue(tile.Keys<T>(a_.k, key, count));
  }
  void PrefetchTask(const QueryTile& tile) {
    PrefetchKeys(tile, tile.FirstKey());
    prefetcher_.Enqueue(tile.Queries<const T>(a_.q));
  }

  float* Keys(Index panel) const { return keys_ + panel * kPanel * packing_.along; }
  float* Values(Index panel) const {
    return values_ + panel * kPanel * packing_.width / F::kPerWord;
  }

  // Scores a strip against a tile of keys and updates its running maxima. Returns false if it sees
  // none of them.
  bool ScoreStrip(Index row, Index key, Index panels) {
    Vec lane_max[kStrip];
    for (Index r = 0; r < kStrip; ++r) lane_max[r] = Splat(row_max_[row + r]);
    bool seen = false;
    for (Index panel = 0; panel < panels; ++panel) {
      BlockMask& mask = masks_[panel];
      tile_.scorer.BuildMask(tile_.query + row, key + panel * kPanel, mask);
      if (mask.empty()) continue;
      seen = true;
      if (!packed_[panel]) {  // on first use, so that hidden keys cost nothing
        packing_.Transposed(tile_.Keys<T>(a_.k, mask.key, kPanel), Keys(panel));
        packing_.Right(tile_.Keys<T>(a_.v, mask.key, kPanel), Values(panel));
        packed_[panel] = true;
      }
      float* scores = scores_ + panel * kBlock;
      tile_.scorer.Score(mask, packing_, queries_ + row * packing_.along, Keys(panel), scores,
                         factors_, prefetcher_);
      for (Index c = mask.begin; c < mask.end; c += kLanes) {
        SUNFORMER_UNROLL for (Index r = 0; r < kStrip; ++r) {
          lane_max[r] = Maximum(lane_max[r], Load(scores + r * kPanel + c));
        }
      }
    }
    if (seen) UpdateRowMax(row, lane_max);
    return seen;
  }

  // The online softmax's step: raises the running maxima, and rescales the sums and outputs.
  void UpdateRowMax(Index row, const Vec* lane_max) {
    float new_max[kStrip], decay[kStrip];
    MaxRows(lane_max, new_max);
    for (Index r = 0; r < kStrip; r += kLanes) {
      const Vec before = Load(row_max_ + row + r), after = Load(new_max + r);
      const Vec shrink = before == -kInfinity ? Splat(1) : Exp2((before - after) * kLog2E);
      Store(decay + r, shrink);
      Store(row_max_ + row + r, after);
      Store(row_sum_ + row + r, Load(row_sum_ + row + r) * shrink);
    }
    for (Index r = 0; r < kStrip; ++r) {
      if (decay[r] == 1) continue;
      float* output = outputs_ + (row + r) * packing_.width;
      for (Index e = 0; e < packing_.width; e += kLanes) {
        Store(output + e, Load(output + e) * decay[r]);
      }
    }
  }

  // Turns the strip's scores into weights, and adds the weighted values to its outputs.
  void AddValues(Index row, Index panels) {
    float shifts[kStrip];
    for (Index r = 0; r < kStrip; r += kLanes) Store(shifts + r, SafeMax(Load(row_max_ + row + r)));
    Vec totals[kStrip] = {};
    for (Index panel = 0; panel < panels; ++panel) {
      const BlockMask& mask = masks_[panel];
      if (mask.empty()) continue;
      if (a_.seeds) {
        tile_.scorer.Dropout(mask, factors_);
        ExpScores<true>(mask, scores_ + panel * kBlock, shifts, totals);
      } else {
        ExpScores<false>(mask, scores_ + panel * kBlock, shifts, totals);
      }
      GemmAccumulate<F>(Scorer::GemmOverKeys(mask, packing_, weights_, Values(panel),
                                             outputs_ + row * packing_.width),
                        prefetcher_);
    }
    float sums[kStrip];
    SumRows(totals, sums);
    for (Index r = 0; r < kStrip; ++r) row_sum_[row + r] += sums[r];
  }

  template <bool kDropout>
  void ExpScores(const BlockMask& mask, const float* scores, const float* shifts,
                 Vec* totals) const {
    const float* const factors = factors_;
    for (Index c = mask.begin, end = mask.end; c < end; c += kLanes) {
      float* const words = weights_ + c / F::kPerWord;
      SUNFORMER_UNROLL for (Index r = 0; r < kStrip; ++r) {
        const Index at = r * kPanel + c;
        // Subtract, then scale: the other order lets rounding push a huge score's exponent above 0.
        const Vec weight = Exp2<T>((Load(scores + at) - shifts[r]) * kLog2E);
        totals[r] += weight;
        F::StoreAlong(words + r * (kPanel / F::kPerWord),
                      kDropout ? weight * Load(factors + at) : weight);
      }
    }
  }

  const Attention& a_;
  const QueryTile tile_;
  const Packing<T> packing_;
  float *const queries_, *const outputs_, *const row_max_,
                                              *const row_sum_;  // per query of the task
  float *const keys_, *const values_, *const scores_;           // per panel of the tile
  float *const weights_, *const factors_;                       // one block each
  BlockMask* const masks_;
  bool* const packed_;
  Prefetcher prefetcher_;
};

}  // namespace sunformer::SUNFORMER_ISA
