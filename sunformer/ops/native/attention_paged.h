// Attention to a pool of keys and values, whose slots a table lists for each sequence.
//
// A single query reads them where they lie, once for all the heads that share them. A run of
// queries, from a prompt, gathers one head's and takes the forward pass of training.
#pragma once

#include "attention_forward.h"
#include "rows.h"

namespace sunformer::SUNFORMER_ISA {

inline bool RotatesKeys(const Pool& pool) { return pool.scales && pool.E % kRotation == 0; }

template <class Function>
SUNFORMER_INLINE void WithElement(const Pool& pool, Function function) {
  pool.scales ? function(std::int8_t{}) : WithType(pool.dtype, function);
}

inline void StoreToken(const Pool& pool, const float* k, const float* v, Index slot, float* row) {
  for (Index head = 0; head < 2 * pool.K; ++head) {
    const bool is_key = head < pool.K;
    const float* from = (is_key ? k : v) + head % pool.K * pool.E;
    const Index place = (head % pool.K * pool.slots + slot) * pool.E;
    if (is_key && RotatesKeys(pool)) {
      std::memcpy(row, from, pool.E * sizeof(float));
      Rotate(row, pool.E), from = row;
    }
    WithElement(pool, [&]<class T>(T) {
      T* const to = static_cast<T*>(is_key ? pool.k : pool.v) + place;
      if constexpr (std::is_same_v<T, std::int8_t>) {
        pool.scales[head * pool.slots + slot] = RoundRow(from, pool.E, to);
      } else {
        EachVector(0, pool.E, [&](Index at, Index n) { Store(to + at, Load(from + at, n), n); });
      }
    });
  }
}

// One key head, as the queries from `query` to `last` of one sequence see it.
template <class T>
struct SeenHead {
  const Paged& p;
  const Index E, first, size;  // the keys from `first` on
  const std::int32_t* const slots;
  const T *const k, *const v;
  const float *const k_scales, *const v_scales;

  SeenHead(const Paged& p, Index query, Index last, Index head)
      : p(p),
        E(p.pool.E),
        first(Max(p.ends[query] - p.window, 0)),
        size(p.ends[last] - first),
        slots(p.table + p.rows[query] * p.S + first),
        k(static_cast<const T*>(p.pool.k) + head * p.pool.slots * E),
        v(static_cast<const T*>(p.pool.v) + head * p.pool.slots * E),
        k_scales(kIsScaled ? p.pool.scales + head * p.pool.slots : nullptr),
        v_scales(kIsScaled ? k_scales + p.pool.K * p.pool.slots : nullptr) {}

  static constexpr bool kIsScaled = std::is_same_v<T, std::int8_t>;
  Index Slot(Index key) const { return Clamp(slots[key], 0, p.pool.slots - 1); }
  float KeyScale(Index slot) const { return kIsScaled ? k_scales[slot] : 1; }
  float ValueScale(Index slot) const { return kIsScaled ? v_scales[slot] : 1; }

  // Scaled, and rotated as the keys are.
  void CopyQuery(Index query, Index head, float* to) const {
    const float* from = p.q + (query * p.H + head) * E;
    const float scale = RotatesKeys(p.pool) ? p.scale / kRotation : p.scale;
    EachVector(0, E, [&](Index at, Index n) { Store(to + at, Load(from + at, n) * scale, n); });
    if (RotatesKeys(p.pool)) Rotate(to, E);
  }
};

template <class T>
class PagedQuery {
 public:
  PagedQuery(const Paged& p, Index query, Index key_head, Arena& arena)
      : seen_(p, query, query, key_head),
        query_(query),
        first_head_(key_head * (p.H / p.pool.K)),
        stride_(RoundUp(p.S, kStrip)),
        queries_(arena.Take(kMostHeads * p.pool.E)),
        scores_(arena.Take(kMostHeads * stride_)) {}

  void Run() {
    const Index end = first_head_ + seen_.p.H / seen_.p.pool.K;
    for (Index head = first_head_; head < end; head += kMostHeads) {
      Attend<kMostHeads>(head, Min(kMostHeads, end - head));
    }
  }

 private:
  static constexpr int kMostHeads = kRegisters / 8, kChunk = 4;  // vectors of a value at once

  template <int kHeads>
  void Attend(Index head, Index heads) {
    if constexpr (kHeads > 1) {
      if (heads < kHeads) return Attend<kHeads - 1>(head, heads);
    }
    const Paged& p = seen_.p;
    const Index E = seen_.E;
    for (int h = 0; h < kHeads; ++h) seen_.CopyQuery(query_, head + h, queries_ + h * E);
    for (Index key = 0; key < seen_.size; key += kStrip) Score<kHeads>(key);
    float factors[kHeads];
    for (int h = 0; h < kHeads; ++h) {
      const float* bias = p.bias ? p.bias + (head + h + 1) * p.S - seen_.size : nullptr;
      factors[h] = Exponentiate(scores_ + h * stride_, bias);
    }
    float* const out = p.out + (query_ * p.H + head) * E;
    for (Index at = 0; at < E; at += kChunk * kLanes) {
      at + kChunk* kLanes <= E ? AddValues<kHeads, true>(at, factors, out)
                               : AddValues<kHeads, false>(at, factors, out);
    }
  }

  template <int kHeads>
  SUNFORMER_INLINE void Score(Index key) {
    const Index E = seen_.E, last = seen_.size - 1;
    Vec dots[kHeads][kStrip];
    for (Index r = 0; r < kStrip; ++r) {
      const Index slot = seen_.Slot(Min(key + r, last));
      const T* const k = seen_.k + slot * E;
      const T* const later = seen_.k + seen_.Slot(Min(key + r + kStrip, last)) * E;
      for (Index at = 0; at < E; at += 64 / sizeof(T)) {
        __builtin_prefetch(later + at, 0, 2);
        __builtin_prefetch(seen_.v + slot * E + at, 0, 2);
      }
      Vec sums[kHeads] = {};
      EachVector(0, E, [&](Index at, Index n) SUNFORMER_LAMBDA {
        const Vec x = Load(k + at, n);
        SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) {
          sums[h] = Fma(Load(queries_ + h * E + at, n), x, sums[h]);
        }
      });
      SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) dots[h][r] = sums[h] * seen_.KeyScale(slot);
    }
    for (int h = 0; h < kHeads; ++h) SumRows(dots[h], scores_ + h * stride_ + key);
  }

  // Turns scores into weights, and returns one over their sum.
  float Exponentiate(float* scores, const float* bias) const {
    Vec highest = Splat(-kInfinity), totals = {};
    EachVector(0, seen_.size, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Vec x = First(n, Load(scores + at) + (bias ? Load(bias + at, n) : Vec{}), -kInfinity);
      Store(scores + at, x);
      highest = Larger(highest, x);
    });
    highest = AcrossLanes(highest, [](Vec a, Vec b, unsigned) { return Larger(a, b); });
    for (Index at = 0; at < seen_.size; at += kLanes) {
      const Vec weights = Exp2((Load(scores + at) - highest) * kLog2E);
      Store(scores + at, weights);
      totals += weights;
    }
    return seen_.size ? 1 / Sum(totals) : 0;
  }

  template <int kHeads, bool kWhole>
  SUNFORMER_INLINE void AddValues(Index first, const float* factors, float* out) const {
    const Index E = seen_.E;
    const auto count = [&](int c) { return kWhole ? kLanes : E - first - c * kLanes; };
    Vec sums[kHeads][kChunk] = {};
    for (Index key = 0; key < seen_.size; ++key) {
      const Index slot = seen_.Slot(key);
      Vec weights[kHeads];
      SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) {
        weights[h] = Splat(scores_[h * stride_ + key] * seen_.ValueScale(slot));
      }
      SUNFORMER_UNROLL for (int c = 0; c < kChunk; ++c) {
        const Vec x = Load(seen_.v + slot * E + first + c * kLanes, count(c));
        SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) sums[h][c] =
            Fma(weights[h], x, sums[h][c]);
      }
    }
    SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) {
      SUNFORMER_UNROLL for (int c = 0; c < kChunk; ++c) {
        Store(out + h * E + first + c * kLanes, sums[h][c] * factors[h], count(c));
      }
    }
  }

  const SeenHead<T> seen_;
  const Index query_, first_head_, stride_;
  float *const queries_, *const scores_;
};

class PagedRun {
 public:
  PagedRun(const Paged& p, Arena& arena)
      : p_(p),
        q_(arena.Take(kLongestRun * p.pool.E)),
        k_(arena.Take(Min(p.S, p.window + kLongestRun) * p.pool.E)),
        v_(arena.Take(Min(p.S, p.window + kLongestRun) * p.pool.E)),
        bias_(arena.Take(p.bias ? p.S + kLongestRun : 0)) {
    a_.dtype = DType::kFloat32, a_.B = a_.H = a_.K = a_.T = 1, a_.E = p.pool.E;
    a_.query_tile = kLongestRun, a_.key_tile = 8 * kPanel;
    a_.q = q_, a_.k = k_, a_.v = v_, a_.offsets = offsets_;
    a_.behind = p.window - 1, a_.scale = 1;
    a_.out = arena.Take(kLongestRun * a_.E);
    a_.peak = arena.Take(kLongestRun), a_.logsum = arena.Take(kLongestRun);
  }

  Forward<float> Task(Arena& arena) const { return {a_, 0, arena}; }

  template <class T>
  void Run(Index query, Index count, Index head, Arena& arena) {
    const SeenHead<T> seen(p_, query, query + count - 1, head / (p_.H / p_.pool.K));
    const Index E = a_.E;
    for (Index r = 0; r < count; ++r) seen.CopyQuery(query + r, head, q_ + r * E);
    for (Index key = 0; key < seen.size; ++key) {
      const Index slot = seen.Slot(key);
      const float k_scale = seen.KeyScale(slot), v_scale = seen.ValueScale(slot);
      EachVector(0, E, [&](Index at, Index n) SUNFORMER_LAMBDA {
        Store(k_ + key * E + at, Load(seen.k + slot * E + at, n) * k_scale, n);
        Store(v_ + key * E + at, Load(seen.v + slot * E + at, n) * v_scale, n);
      });
    }
    a_.T = count, a_.S = seen.size, offsets_[0] = seen.size - count;
    if (p_.bias) {  // the pass reads it for later keys too, before it hides them
      std::memcpy(bias_, p_.bias + (head + 1) * p_.S - seen.size, seen.size * sizeof(float));
      Zero(bias_ + seen.size, count);
      a_.bias = {bias_ + count - 1, 0, 0, -1, 1};
    }
    Task(arena).Run(false);
    for (Index r = 0; r < count; ++r) {
      const float* from = static_cast<float*>(a_.out) + r * E;
      std::memcpy(p_.out + ((query + r) * p_.H + head) * E, from, E * sizeof(float));
    }
  }

 private:
  const Paged& p_;
  float *const q_, *const k_, *const v_, *const bias_;
  std::int32_t offsets_[2] = {};
  Attention a_ = {};
};

inline Index PagedScratch(const Paged& p, bool runs) {
  Arena single(nullptr), run(nullptr);
  PagedQuery<float>(p, 0, 0, single);
  if (runs) PagedRun(p, run).Task(run);
  return Max(single.used(), run.used());
}

inline void AttendSingle(const Paged& p, Index query, Index key_head, float* scratch) {
  Arena arena(scratch);
  WithElement(p.pool, [&]<class T>(T) { PagedQuery<T>(p, query, key_head, arena).Run(); });
}

inline void AttendRun(const Paged& p, Index query, Index count, Index head, float* scratch) {
  Arena arena(scratch);
  PagedRun run(p, arena);
  WithElement(p.pool, [&]<class T>(T) { run.Run<T>(query, count, head, arena); });
}

inline constexpr PagedKernels kPagedKernels = {StoreToken, PagedScratch, AttendSingle, AttendRun};

}  // namespace sunformer::SUNFORMER_ISA
