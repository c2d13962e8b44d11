// Flash attention's backward pass. A task owns one tile of one key head, and streams the queries
// past it.
//
// Weights are recomputed from the saved log-sum-exp, so there are five matmuls per pair of tiles.
// dk and dv belong to the task. dq is a sum over key tiles, and a shared bias's gradient a sum over
// heads or examples. Tasks that share such a sum form a pipeline: each starts a group of queries
// only when its predecessor has finished that group. So all cores can work on one head, nothing is
// stored per thread, and every sum is taken in the same order on every run.
#pragma once

#include "attention_scores.h"

namespace sunformer::SUNFORMER_ISA {

inline constexpr Index kGroup = kPanel;  // queries streamed at once

// The keys that a backward task owns.
struct KeyTile {
  const Attention& a;
  const Index task, example, key_head, tile, key, first_head, end_head;

  KeyTile(const Attention& a, Index task)
      : a(a),
        task(task),
        example(task / a.K % a.B),
        key_head(task % a.K),
        tile(task / (a.B * a.K)),
        key(tile * a.key_tile),
        first_head(key_head * (a.H / a.K)),
        end_head(first_head + a.H / a.K) {}

  template <class T, class Void>
  Rows<T> Queries(Void* array, Index head, Index query) const {
    return HeadRows<T>(array, a.T, a.H, a.E, example, head, query, kGroup);
  }
  template <class T, class Void>
  Rows<T> Keys(Void* array, Index from, Index count) const {
    return HeadRows<T>(array, a.S, a.K, a.E, example, key_head, key + from, count);
  }

  Index PerRow(Index head, Index query) const { return (example * a.H + head) * a.T + query; }

  // Returns the previous task that adds to the same part of the bias's gradient, or -1.
  Index BiasSharer() const {
    if (!a.d_bias.data) return -1;
    const bool heads_share = a.d_bias.head == 0, examples_share = a.d_bias.example == 0;
    if (heads_share && key_head > 0) return task - 1;
    if (examples_share && example > 0) return task - (heads_share ? 1 : a.K);
    return -1;
  }
};

template <class T>
class Backward {
  using F = Format<T>;
  static constexpr Index kStrips = kGroup / kStrip;
  static constexpr Index kPerWord = F::kPerWord;

 public:
  static Index Tasks(const Attention& a) { return a.B * a.K * CeilDiv(a.S, a.key_tile); }

  Backward(const Attention& a, Index task, Arena& arena)
      : a_(a),
        tile_(a, task),
        panels_(CeilDiv(Min(a.key_tile, a.S - tile_.key), kPanel)),
        packing_(a.E),
        keys_transposed_(arena.Take(a.key_tile * packing_.along)),
        values_transposed_(arena.Take(a.key_tile * packing_.along)),
        keys_(arena.Take(a.key_tile * packing_.width / kPerWord)),
        dk_(arena.Take(a.key_tile * packing_.width)),
        dv_(arena.Take(a.key_tile * packing_.width)),
        packed_(arena.Take<bool>(a.key_tile / kPanel)),
        queries_(packing_, arena),
        d_out_(packing_, arena),
        dq_(arena.Take(kGroup * packing_.width)),
        weights_(arena.Take(kGroup * kPanel)),
        d_scores_(arena.Take(kGroup * kPanel)),
        d_scores_along_(kPerWord == 1 ? d_scores_ : arena.Take(kGroup * kPanel / kPerWord)),
        softcap_grads_(arena.Take(kGroup * kPanel)),
        dropout_(arena.Take(kBlock)) {}

  void Run(bool more) {
    std::memset(packed_, 0, panels_);
    Zero(dk_, panels_ * kPanel * packing_.width);
    Zero(dv_, panels_ * kPanel * packing_.width);

    // From the last queries down: under causality every key tile has work there, so the pipeline
    // fills at once.
    const Index groups = CeilDiv(a_.T, kGroup), sharer = tile_.BiasSharer();
    if (more) PrefetchTask(KeyTile(a_, tile_.task + 1), (groups - 1) * kGroup);
    prefetcher_.Enqueue(tile_.Keys<T>(a_.dv, 0, a_.key_tile));
    prefetcher_.Enqueue(tile_.Keys<T>(a_.dk, 0, a_.key_tile));
    for (Index done = 1; done <= groups; ++done) {
      if (sharer >= 0) Await(sharer, done);
      for (Index head = tile_.first_head; head < tile_.end_head; ++head) {
        RunGroup(head, (groups - done) * kGroup, done);
      }
      __atomic_store_n(a_.progress + tile_.task, done, __ATOMIC_RELEASE);
    }

    packing_.Unpack(dk_, tile_.Keys<T>(a_.dk, 0, a_.key_tile), [&](Index) { return a_.scale; });
    packing_.Unpack(dv_, tile_.Keys<T>(a_.dv, 0, a_.key_tile), [](Index) { return 1.0f; });
  }

 private:
  // A group of rows as both a left and a right operand. In float32 the two layouts coincide.
  struct Operand {
    float *const left, *const right;

    Operand(const Packing<T>& packing, Arena& arena)
        : left(arena.Take(kGroup * packing.along)),
          right(kPerWord == 1 ? left : arena.Take(kGroup * packing.width / kPerWord)) {}

    void Pack(const Packing<T>& packing, Rows<const T> rows) const {
      packing.Left(rows, kGroup, left);
      if (kPerWord > 1) packing.Right(rows, right);
    }
  };

  void PrefetchGroup(const KeyTile& tile, Index head, Index query) {
    if (tile.key == 0) {
      prefetcher_.Enqueue(tile.Queries<const T>(a_.out, head, query));
    } else {
      prefetcher_.Enqueue(tile.Queries<float>(a_.dq_partial, head, query));
    }
    prefetcher_.Enqueue(tile.Queries<const T>(a_.d_out, head, query));
    prefetcher_.Enqueue(tile.Queries<const T>(a_.q, head, query));
  }
  void PrefetchTask(const KeyTile& tile, Index query) {
    prefetcher_.Enqueue(tile.Keys<const T>(a_.v, 0, a_.key_tile));
    prefetcher_.Enqueue(tile.Keys<const T>(a_.k, 0, a_.key_tile));
    PrefetchGroup(tile, tile.first_head, query);
  }

  void Await(Index task, Index done) const {
    while (__atomic_load_n(a_.progress + task, __ATOMIC_ACQUIRE) < done) Yield();
  }

  void RunGroup(Index head, Index query, Index done) {
    // The key tiles in this group's pipeline. One always is, so that dq gets written.
    const Scorer scorer(a_, tile_.example, head);
    const Index first = Min(scorer.FirstKey(query), a_.S - 1) / a_.key_tile;
    const Index last = Max(first, (scorer.EndKey(Min(query + kGroup, a_.T) - 1) - 1) / a_.key_tile);
    const Index tile = tile_.key / a_.key_tile;
    if (tile < first || tile > last) return;
    if (tile > first) Await(tile_.task - a_.B * a_.K, done);

    bool started = false;
    for (Index panel = 0; panel < panels_; ++panel) {
      bool seen = false;
      for (Index s = 0; s < kStrips; ++s) {
        scorer.BuildMask(query + s * kStrip, tile_.key + panel * kPanel, masks_[s]);
        seen |= !masks_[s].empty();
      }
      if (!seen) continue;
      if (!started) {
        StartDq(head, query, tile == first);
        PackGroup(head, query);
        if (head + 1 < tile_.end_head) {
          PrefetchGroup(tile_, head + 1, query);
        } else if (query > 0) {
          PrefetchGroup(tile_, tile_.first_head, query - kGroup);
        }
        if (tile == last) prefetcher_.Enqueue(tile_.Queries<T>(a_.dq, head, query));
        started = true;
      }
      if (!packed_[panel]) PackPanel(panel);
      RunPanel(scorer, panel);
    }

    if (!started && tile != first && tile != last) return;
    if (!started) StartDq(head, query, tile == first);
    if (tile == last) {
      packing_.Unpack(dq_, tile_.Queries<T>(a_.dq, head, query), [&](Index) { return a_.scale; });
    } else {
      packing_.Unpack(dq_, tile_.Queries<float>(a_.dq_partial, head, query),
                      [](Index) { return 1; });
    }
  }

  // Loads dq from the previous task of the group's pipeline. The first task zeroes it instead, and
  // computes each row's delta.
  void StartDq(Index head, Index query, bool first) {
    if (!first) {
      const auto partial = tile_.Queries<const float>(a_.dq_partial, head, query);
      return Packing<float>(a_.E).Left(partial, kGroup, dq_);
    }
    Zero(dq_, kGroup * packing_.width);

    // The softmax's gradient subtracts the weighted mean of d_weights, which equals d_out . out.
    const auto out = tile_.Queries<const T>(a_.out, head, query);
    const auto d_out = tile_.Queries<const T>(a_.d_out, head, query);
    Vec products[kGroup];
    for (Index r = 0; r < kGroup; ++r) {
      Vec sum = {};
      for (Index e = 0; e < out.size && r < out.count; e += kLanes) {
        sum = Fma(Load(out[r] + e, out.size - e), Load(d_out[r] + e, out.size - e), sum);
      }
      products[r] = sum;
    }
    for (Index r = 0; r < kGroup; r += kStrip) SumRows(products + r, deltas_ + r);
    const Index at = tile_.PerRow(head, query);
    for (Index r = 0; r < out.count; ++r) {
      a_.means[at + r] = deltas_[r] - (a_.d_lse ? a_.d_lse[at + r] : 0);
    }
  }

  void PackGroup(Index head, Index query) {
    queries_.Pack(packing_, tile_.Queries<const T>(a_.q, head, query));
    d_out_.Pack(packing_, tile_.Queries<const T>(a_.d_out, head, query));
    const Index at = tile_.PerRow(head, query);
    for (Index r = 0; r < kGroup; r += kLanes) {
      const Index count = a_.T - query - r;
      Store(shifts_ + r, SafeMax(Load(a_.peak + at + r, count)));
      Store(log2_sums_ + r, Load(a_.logsum + at + r, count) * kLog2E);
      Store(deltas_ + r, Load(a_.means + at + r, count));
    }
  }

  void PackPanel(Index panel) {
    const auto k = tile_.Keys<const T>(a_.k, panel * kPanel, kPanel);
    const auto v = tile_.Keys<const T>(a_.v, panel * kPanel, kPanel);
    packing_.Transposed(k, keys_transposed_ + panel * kPanel * packing_.along);
    packing_.Right(k, keys_ + panel * kPanel * packing_.width / kPerWord);
    packing_.Transposed(v, values_transposed_ + panel * kPanel * packing_.along);
    packed_[panel] = true;
  }

  // Runs the five matmuls of one group and one panel. Each runs over all strips before the next
  // starts, so its right operand stays cached.
  void RunPanel(const Scorer& scorer, Index panel) {
    const Index along = packing_.along, width = packing_.width, key = panel * kPanel;
    EachStrip([&](const BlockMask& mask, Index row) {
      scorer.Score(mask, packing_, queries_.left + row * along, keys_transposed_ + key * along,
                   weights_ + row * kPanel, softcap_grads_ + row * kPanel, prefetcher_);
    });
    EachStrip([&](const BlockMask& mask, Index row) {
      Gemm<F>(Scorer::GemmOverHead(mask, packing_, d_out_.left + row * along,
                                   values_transposed_ + key * along, d_scores_ + row * kPanel),
              1, prefetcher_);
    });
    EachStrip([&](const BlockMask& mask, Index row) {
      if (a_.seeds) scorer.Dropout(mask, dropout_);
      if (a_.seeds || a_.softcap || a_.d_bias.data) {
        SoftmaxBackward<true>(scorer, mask, row);
      } else {
        SoftmaxBackward<false>(scorer, mask, row);
      }
    });
    AddOverQueries(weights_, d_out_.right, dv_ + key * width);
    AddOverQueries(d_scores_, queries_.right, dk_ + key * width);
    EachStrip([&](const BlockMask& mask, Index row) {
      GemmAccumulate<F>(
          Scorer::GemmOverKeys(mask, packing_, d_scores_along_ + row * kPanel / kPerWord,
                               keys_ + key * width / kPerWord, dq_ + row * width),
          prefetcher_);
    });
  }

  template <class Function>
  SUNFORMER_INLINE void EachStrip(Function function) const {
    for (Index s = 0; s < kStrips; ++s) {
      if (!masks_[s].empty()) function(masks_[s], s * kStrip);
    }
  }

  // In place, turns scores into weights and d_weights into d_scores, as words that run across
  // queries. Those for kPerWord queries replace the row of the first of them.
  template <bool kOptions>
  void SoftmaxBackward(const Scorer& scorer, const BlockMask& mask, Index row) const {
    float *const weights = weights_, *const d_scores = d_scores_;
    for (Index c = mask.begin, end = mask.end; c < end; c += kLanes) {
      float* const along = d_scores_along_ + c / kPerWord;
      SUNFORMER_UNROLL for (Index first = 0; first < kStrip; first += kPerWord) {
        Vec weight[kPerWord], d_score[kPerWord];
        SUNFORMER_UNROLL for (Index i = 0; i < kPerWord; ++i) {
          const Index r = row + first + i, at = r * kPanel + c;
          weight[i] = Exp2<T>((Load(weights + at) - shifts_[r]) * kLog2E - log2_sums_[r]);
          const Vec dropout = kOptions && a_.seeds ? Load(dropout_ + at - row * kPanel) : Splat(1);
          d_score[i] = weight[i] * (Load(d_scores + at) * dropout - deltas_[r]);
          weight[i] *= dropout;
          if (kOptions && a_.d_bias.data) {
            AddToBias(scorer, mask.query + first + i, mask.key + c, d_score[i]);
          }
          if (kOptions && a_.softcap) d_score[i] *= Load(softcap_grads_ + at);
          if (kPerWord > 1) F::StoreAlong(along + r * (kPanel / kPerWord), d_score[i]);
        }
        Store(weights + (row + first) * kPanel + c, F::Across(weight));
        Store(d_scores + (row + first) * kPanel + c, F::Across(d_score));
      }
    }
  }

  SUNFORMER_INLINE void AddToBias(const Scorer& scorer, Index query, Index key, Vec x) const {
    if (query >= a_.T || key >= a_.S) return;
    float* to = scorer.At(a_.d_bias, query, key) + tile_.tile * a_.d_bias_tile;
    Store(to, Load(to, a_.S - key) + x, a_.S - key);
  }

  // sums += transpose(block) rows, for each kStrip keys over the runs of strips that cover them.
  void AddOverQueries(const float* block, const float* rows, float* sums) {
    const Index width = packing_.width;
    for (Index c = 0; c < kPanel; c += kStrip) {
      const auto covers = [&](Index s) { return masks_[s].begin <= c && c < masks_[s].end; };
      for (Index s = 0; s < kStrips; ++s) {
        if (!covers(s)) continue;
        const Index row = s * kStrip;
        while (s + 1 < kStrips && covers(s + 1)) ++s;
        GemmAccumulate<F>({.rows = kStrip,
                           .columns = width,
                           .depth = ((s + 1) * kStrip - row) / kPerWord,
                           .a = block + row * kPanel + c,
                           .a_row = 1,
                           .a_depth = kPerWord * kPanel,
                           .b = rows + row / kPerWord * width,
                           .b_depth = width,
                           .c = sums + c * width,
                           .c_row = width},
                          prefetcher_);
      }
    }
  }

  const Attention& a_;
  const KeyTile tile_;
  const Index panels_;
  const Packing<T> packing_;
  // Per key of the tile.
  float *const keys_transposed_, *const values_transposed_, *const keys_, *const dk_, *const dv_;
  bool* const packed_;
  // Per query of the group.
  const Operand queries_, d_out_;
  float* const dq_;
  float shifts_[kGroup], log2_sums_[kGroup], deltas_[kGroup];
  // Per pair of a group and a panel.
  float *const weights_, *const d_scores_, *const d_scores_along_, *const softcap_grads_,
                                                                       *const dropout_;
  BlockMask masks_[kStrips];
  Prefetcher prefetcher_;
};

}  // namespace sunformer::SUNFORMER_ISA
