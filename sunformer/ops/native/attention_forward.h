// The forward pass. A task owns one tile of one head's queries, and walks over tiles of keys.
//
// A tile of keys and values is packed once and serves every strip of the task from fast memory.
// With one key tile (coarse fusion) each strip takes a plain softmax. With several (fine fusion)
// it keeps a running maximum and sum, and rescales what it has when the maximum grows.
#pragma once

#include "scores.h"

namespace sunformer::SUNFORMER_ISA {

template <class T>
class Forward {
  using F = Format<T>;

 public:
  static Index Tasks(const Attention& a) { return a.B * a.H * CeilDiv(a.T, a.query_tile); }

  // Tasks start with the last queries, which under causality have the most work.
  Forward(const Attention& a, Index task, Arena& arena)
      : a_(a),
        example_(task / a.H % a.B),
        head_(task % a.H),
        query_((Tasks(a) - 1 - task) / (a.B * a.H) * a.query_tile),
        rows_(Min(a.query_tile, a.T - query_)),
        scorer_(a, example_, head_),
        packing_(a.E),
        queries_(arena.Take(a.query_tile * packing_.along)),
        outputs_(arena.Take(a.query_tile * packing_.width)),
        peaks_(arena.Take(a.query_tile)),
        totals_(arena.Take(a.query_tile)),
        keys_(arena.Take(a.key_tile * packing_.along)),
        values_(arena.Take(a.key_tile * packing_.width / F::kPerWord)),
        scores_(arena.Take(a.key_tile * kStrip)),
        weights_(arena.Take(kBlock)),
        factors_(arena.Take(kBlock)),
        sights_(arena.Take<Sight>(a.key_tile / kPanel)),
        packed_(arena.Take<bool>(a.key_tile / kPanel)) {}

  void Run() {
    const Index padded = RoundUp(rows_, kStrip);
    QueryRows<const T>(a_.q).Prefetch();
    packing_.Left(QueryRows<const T>(a_.q), padded, queries_);
    Zero(outputs_, padded * packing_.width);
    Zero(totals_, padded);
    for (Index r = 0; r < padded; ++r) peaks_[r] = -kInfinity;

    // Key tiles start at fixed multiples, so a row's result does not depend on its task.
    const Index end = scorer_.EndKey(query_ + rows_ - 1);
    for (Index key = scorer_.FirstKey(query_) / a_.key_tile * a_.key_tile; key < end;
         key += a_.key_tile) {
      const Index panels = CeilDiv(Min(a_.key_tile, end - key), kPanel);
      std::memset(packed_, 0, panels);
      for (Index row = 0; row < rows_; row += kStrip) {
        if (ScoreStrip(row, key, panels)) AddValues(row, panels);
      }
    }

    packing_.Unpack(outputs_, QueryRows<T>(a_.out),
                    [&](Index r) { return totals_[r] == 0 ? 0 : 1 / totals_[r]; });
    const Index at = (example_ * a_.H + head_) * a_.T + query_;
    for (Index r = 0; r < rows_; ++r) {
      a_.peak[at + r] = peaks_[r];
      a_.logsum[at + r] = totals_[r] == 0 ? 0 : __builtin_logf(totals_[r]);
    }
  }

 private:
  template <class U, class Void>
  Rows<U> QueryRows(Void* array) const {
    return HeadRows<U>(array, a_.T, a_.H, a_.E, example_, head_, query_, rows_);
  }
  Rows<const T> KeyRows(const void* array, Index key) const {
    return HeadRows<const T>(array, a_.S, a_.K, a_.E, example_, head_ / (a_.H / a_.K), key, kPanel);
  }
  float* Keys(Index panel) const { return keys_ + panel * kPanel * packing_.along; }
  float* Values(Index panel) const {
    return values_ + panel * kPanel * packing_.width / F::kPerWord;
  }

  // Scores a strip against a tile of keys and raises its peaks. False if it sees none of them.
  bool ScoreStrip(Index row, Index key, Index panels) {
    Vec highest[kStrip];
    for (Index r = 0; r < kStrip; ++r) highest[r] = Splat(peaks_[row + r]);
    bool seen = false;
    for (Index panel = 0; panel < panels; ++panel) {
      Sight& sight = sights_[panel];
      scorer_.Look(query_ + row, key + panel * kPanel, sight);
      if (sight.empty()) continue;
      seen = true;
      if (!packed_[panel]) {  // on first use, so that hidden keys are never read
        KeyRows(a_.k, sight.key).Prefetch();
        KeyRows(a_.v, sight.key).Prefetch();
        packing_.Transposed(KeyRows(a_.k, sight.key), Keys(panel));
        packing_.Right(KeyRows(a_.v, sight.key), Values(panel));
        packed_[panel] = true;
      }
      float* scores = scores_ + panel * kBlock;
      scorer_.Score(sight, packing_, queries_ + row * packing_.along, Keys(panel), scores,
                    factors_);
      for (Index c = sight.begin; c < sight.end; c += kLanes) {
        SUNFORMER_UNROLL for (Index r = 0; r < kStrip; ++r) {
          highest[r] = Larger(highest[r], Load(scores + r * kPanel + c));
        }
      }
    }
    if (seen) RaisePeaks(row, highest);
    return seen;
  }

  void RaisePeaks(Index row, const Vec* highest) {
    float peaks[kStrip], decay[kStrip];
    MaxRows(highest, peaks);
    for (Index r = 0; r < kStrip; r += kLanes) {
      const Vec before = Load(peaks_ + row + r), after = Load(peaks + r);
      const Vec shrink = before == -kInfinity ? Splat(1) : Exp2((before - after) * kLog2E);
      Store(decay + r, shrink);
      Store(peaks_ + row + r, after);
      Store(totals_ + row + r, Load(totals_ + row + r) * shrink);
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
    for (Index r = 0; r < kStrip; ++r) shifts[r] = Shift(peaks_[row + r]);
    Vec totals[kStrip] = {};
    for (Index panel = 0; panel < panels; ++panel) {
      const Sight& sight = sights_[panel];
      if (sight.empty()) continue;
      if (a_.seeds) {
        scorer_.Dropout(sight, factors_);
        Weigh<true>(sight, scores_ + panel * kBlock, shifts, totals);
      } else {
        Weigh<false>(sight, scores_ + panel * kBlock, shifts, totals);
      }
      Accumulate<F>(Scorer::OverKeys(sight, packing_, weights_, Values(panel),
                                     outputs_ + row * packing_.width));
    }
    float sums[kStrip];
    SumRows(totals, sums);
    for (Index r = 0; r < kStrip; ++r) totals_[row + r] += sums[r];
  }

  template <bool kDropout>
  void Weigh(const Sight& sight, const float* scores, const float* shifts, Vec* totals) const {
    float* const weights = weights_;
    const float* const factors = factors_;
    for (Index c = sight.begin, end = sight.end; c < end; c += kLanes) {
      SUNFORMER_UNROLL for (Index r = 0; r < kStrip; ++r) {
        const Index at = r * kPanel + c;
        // Subtract, then scale: the other order lets rounding push a huge score's exponent above 0.
        const Vec weight = Exp2((Load(scores + at) - shifts[r]) * kLog2E);
        totals[r] += weight;
        F::StoreAlong(weights + at / F::kPerWord, kDropout ? weight * Load(factors + at) : weight);
      }
    }
  }

  const Attention& a_;
  const Index example_, head_, query_, rows_;
  const Scorer scorer_;
  const Packing<T> packing_;
  float *const queries_, *const outputs_, *const peaks_, *const totals_;  // per query of the task
  float *const keys_, *const values_, *const scores_;                     // per panel of the tile
  float *const weights_, *const factors_;                                 // one block each
  Sight* const sights_;
  bool* const packed_;
};

}  // namespace sunformer::SUNFORMER_ISA
