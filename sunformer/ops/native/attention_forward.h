// The forward pass. A task owns one tile of one head's queries, and walks over tiles of keys.
//
// A tile of keys and values is packed once and serves every strip of the task from fast memory.
// With one key tile (coarse fusion) each strip takes a plain softmax. With several (fine fusion)
// it keeps a running maximum and sum, and rescales what it has when the maximum grows.
#pragma once

#include "scores.h"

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
        own_(a, task),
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

  void Run(bool more) {
    const Index padded = RoundUp(own_.rows, kStrip);
    packing_.Left(own_.Queries<const T>(a_.q), padded, queries_);
    Zero(outputs_, padded * packing_.width);
    Zero(totals_, padded);
    for (Index r = 0; r < padded; ++r) peaks_[r] = -kInfinity;

    for (Index key = own_.FirstKey(), end = own_.EndKey(); key < end; key += a_.key_tile) {
      if (key + a_.key_tile < end) {
        AnnounceKeys(own_, key + a_.key_tile);
      } else {
        if (more) AnnounceTask(QueryTile(a_, own_.task + 1));
        lookahead_.Announce(own_.Queries<T>(a_.out));
      }
      const Index panels = CeilDiv(Min(a_.key_tile, end - key), kPanel);
      std::memset(packed_, 0, panels);
      for (Index row = 0; row < own_.rows; row += kStrip) {
        if (ScoreStrip(row, key, panels)) AddValues(row, panels);
      }
    }

    packing_.Unpack(outputs_, own_.Queries<T>(a_.out),
                    [&](Index r) { return totals_[r] == 0 ? 0 : 1 / totals_[r]; });
    const Index at = (own_.example * a_.H + own_.head) * a_.T + own_.query;
    for (Index r = 0; r < own_.rows; ++r) {
      a_.peak[at + r] = peaks_[r];
      a_.logsum[at + r] = totals_[r] == 0 ? 0 : __builtin_logf(totals_[r]);
    }
  }

 private:
  void AnnounceKeys(const QueryTile& tile, Index key) {
    const Index count = Min(a_.key_tile, tile.EndKey() - key);
    lookahead_.Announce(tile.Keys<T>(a_.v, key, count));
    lookahead_.Announce(tile.Keys<T>(a_.k, key, count));
  }
  void AnnounceTask(const QueryTile& tile) {
    AnnounceKeys(tile, tile.FirstKey());
    lookahead_.Announce(tile.Queries<const T>(a_.q));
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
      own_.scorer.Look(own_.query + row, key + panel * kPanel, sight);
      if (sight.empty()) continue;
      seen = true;
      if (!packed_[panel]) {  // on first use, so that hidden keys cost nothing
        packing_.Transposed(own_.Keys<T>(a_.k, sight.key, kPanel), Keys(panel));
        packing_.Right(own_.Keys<T>(a_.v, sight.key, kPanel), Values(panel));
        packed_[panel] = true;
      }
      float* scores = scores_ + panel * kBlock;
      own_.scorer.Score(sight, packing_, queries_ + row * packing_.along, Keys(panel), scores,
                        factors_, lookahead_);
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
    for (Index r = 0; r < kStrip; r += kLanes) Store(shifts + r, Shift(Load(peaks_ + row + r)));
    Vec totals[kStrip] = {};
    for (Index panel = 0; panel < panels; ++panel) {
      const Sight& sight = sights_[panel];
      if (sight.empty()) continue;
      if (a_.seeds) {
        own_.scorer.Dropout(sight, factors_);
        Weigh<true>(sight, scores_ + panel * kBlock, shifts, totals);
      } else {
        Weigh<false>(sight, scores_ + panel * kBlock, shifts, totals);
      }
      Accumulate<F>(Scorer::OverKeys(sight, packing_, weights_, Values(panel),
                                     outputs_ + row * packing_.width),
                    lookahead_);
    }
    float sums[kStrip];
    SumRows(totals, sums);
    for (Index r = 0; r < kStrip; ++r) totals_[row + r] += sums[r];
  }

  template <bool kDropout>
  void Weigh(const Sight& sight, const float* scores, const float* shifts, Vec* totals) const {
    const float* const factors = factors_;
    for (Index c = sight.begin, end = sight.end; c < end; c += kLanes) {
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
  const QueryTile own_;
  const Packing<T> packing_;
  float *const queries_, *const outputs_, *const peaks_, *const totals_;  // per query of the task
  float *const keys_, *const values_, *const scores_;                     // per panel of the tile
  float *const weights_, *const factors_;                                 // one block each
  Sight* const sights_;
  bool* const packed_;
  Lookahead lookahead_;
};

}  // namespace sunformer::SUNFORMER_ISA
