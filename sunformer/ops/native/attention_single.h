// Attention's forward pass for one query over contiguous keys. A task owns one head of one example.
// attention_paged.h has the kernel for the KV cache.
//
// Each key and value is used once, so they are read in place. attention_forward.h would pack them
// and compute a whole strip of queries, which takes about twice as long. Scores are summed in
// another order than in attention_scores.h, so no backward pass may follow this one.
#pragma once

#include "attention_scores.h"

namespace sunformer::SUNFORMER_ISA {

template <class T>
class SingleQuery {
 public:
  static Index Tasks(const Attention& a) { return a.B * a.H; }

  SingleQuery(const Attention& a, Index task, Arena& arena)
      : a_(a),
        task_(task),
        scorer_(a, task / a.H, task % a.H),
        first_row_((task / a.H * a.S * a.K + task % a.H / (a.H / a.K)) * a.E),
        query_(arena.Take(a.E)),
        output_(arena.Take(a.E)),
        scores_(arena.Take(RoundUp(a.S, kPanel))) {}

  void Run(bool) {
    EachVector(0, a_.E, [&](Index at, Index count) SUNFORMER_LAMBDA {
      Store(query_ + at, Load(static_cast<const T*>(a_.q) + task_ * a_.E + at, count));
      Store(output_ + at, Vec{});
    });
    const Index first = scorer_.FirstKey(0) / kPanel * kPanel, end = scorer_.EndKey(0);
    Vec lane_max = Splat(-kInfinity);
    for (Index key = first; key < end; key += kPanel) {
      BlockMask mask;
      scorer_.BuildMask(0, key, mask);
      const std::uint64_t visible = mask.empty() ? 0 : mask.keys[0];
      for (Index c = 0; c < kPanel; c += kStrip) Score(key + c, visible >> c, lane_max);
    }
    float peak = -kInfinity;
    for (int i = 0; i < kLanes; ++i) peak = lane_max[i] > peak ? lane_max[i] : peak;

    Vec totals = {};
    for (Index key = first; key < end; key += kLanes) {
      const Vec weights = Exp2((Load(scores_ + key) - SafeMax(Splat(peak))) * kLog2E);
      totals += weights;
      for (int i = 0; i < kLanes; ++i) {
        if (weights[i] != 0) AddValue(key + i, weights[i]);
      }
    }
    const float total = Sum(totals), factor = total == 0 ? 0 : 1 / total;
    EachVector(0, a_.E, [&](Index at, Index count) SUNFORMER_LAMBDA {
      Store(static_cast<T*>(a_.out) + task_ * a_.E + at, Load(output_ + at) * factor, count);
    });
    a_.peak[task_] = peak;
    a_.logsum[task_] = total == 0 ? 0 : __builtin_logf(total);
  }

 private:
  const T* Row(const void* array, Index key) const {
    return static_cast<const T*>(array) + first_row_ + key * a_.K * a_.E;
  }

  // Scores kStrip keys, of which the low bits of `visible` are seen.
  void Score(Index key, std::uint32_t visible, Vec& lane_max) {
    Vec dots[kStrip] = {};
    for (Index r = 0; r < kStrip; ++r) {
      if (!(visible >> r & 1)) continue;
      const T *k = Row(a_.k, key + r), *v = Row(a_.v, key + r);
      const T* later = Row(a_.k, Min(key + r + kStrip, a_.S - 1));
      EachVector(0, a_.E, [&](Index at, Index count) SUNFORMER_LAMBDA {
        __builtin_prefetch(later + at, 0, 2);
        __builtin_prefetch(v + at, 0, 2);
        dots[r] = Fma(Load(query_ + at), Load(k + at, count), dots[r]);
      });
    }
    SumRows(dots, scores_ + key);

    const Bits lane = (Bits{} + 1) << LaneIndex();
    for (Index at = key; at < key + kStrip; at += kLanes, visible >>= kLanes) {
      Vec x = Load(scores_ + at) * a_.scale;
      if (a_.softcap) x = Tanh(x / a_.softcap) * a_.softcap;
      if (a_.bias.data && at < a_.S) {
        const float* bias = scorer_.At(a_.bias, 0, at);
        x += a_.bias.key ? Load(bias, a_.S - at) : Splat(*bias);
      }
      x = (lane & visible) != 0 ? x : Splat(-kInfinity);
      Store(scores_ + at, x);
      lane_max = Maximum(lane_max, x);
    }
  }

  void AddValue(Index key, float weight) {
    const T* v = Row(a_.v, key);
    EachVector(0, a_.E, [&](Index at, Index count) SUNFORMER_LAMBDA {
      Store(output_ + at, Fma(Splat(weight), Load(v + at, count), Load(output_ + at)));
    });
  }

  const Attention& a_;
  const Index task_;
  const Scorer scorer_;
  const Index first_row_;  // of this head's keys, and of its values
  float *const query_, *const output_, *const scores_;
};

}  // namespace sunformer::SUNFORMER_ISA
