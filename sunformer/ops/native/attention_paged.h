// Paged attention: attention over a KV cache, whose slots a block table lists for each sequence. A
// block is one token.
//
// Decode has one query, and reads the cache in place, once for all the heads that share a key head
// (GQA). Prefill has a run of queries: it gathers one head's keys and values, and calls
// attention_forward.h.
#pragma once

#include "attention_forward.h"
#include "quantize_row.h"

namespace sunformer::SUNFORMER_ISA {

inline bool RotatesKeys(const KvCache& cache) { return cache.scales && cache.E % kRotation == 0; }

template <class Function>
SUNFORMER_INLINE void WithElement(const KvCache& cache, Function function) {
  cache.scales ? function(std::int8_t{}) : WithType(cache.dtype, function);
}

// Writes one token's keys and values to a slot of the KV cache, quantized if that is int8.
inline void StoreToken(const KvCache& cache, const float* k, const float* v, Index slot,
                       float* row) {
  for (Index head = 0; head < 2 * cache.K; ++head) {
    const bool is_key = head < cache.K;
    const float* from = (is_key ? k : v) + head % cache.K * cache.E;
    const Index offset = (head % cache.K * cache.slots + slot) * cache.E;
    if (is_key && RotatesKeys(cache)) {
      std::memcpy(row, from, cache.E * sizeof(float));
      HadamardRotate(row, cache.E);
      from = row;
    }
    WithElement(cache, [&]<class T>(T) {
      T* const to = static_cast<T*>(is_key ? cache.k : cache.v) + offset;
      if constexpr (std::is_same_v<T, std::int8_t>) {
        cache.scales[head * cache.slots + slot] = QuantizeRow(from, cache.E, to);
      } else {
        EachVector(0, cache.E, [&](Index at, Index n) { Store(to + at, Load(from + at, n), n); });
      }
    });
  }
}

// One key head of the KV cache, as the queries from `query` to `last` of one sequence see it.
template <class T>
struct CachedHead {
  const PagedAttention& p;
  const Index E, first, size;  // the keys from `first` on
  const std::int32_t* const slots;
  const T *const k, *const v;
  const float *const k_scales, *const v_scales;

  CachedHead(const PagedAttention& p, Index query, Index last, Index head)
      : p(p),
        E(p.cache.E),
        first(Max(p.ends[query] - p.window, 0)),
        size(p.ends[last] - first),
        slots(p.table + p.rows[query] * p.S + first),
        k(static_cast<const T*>(p.cache.k) + head * p.cache.slots * E),
        v(static_cast<const T*>(p.cache.v) + head * p.cache.slots * E),
        k_scales(kIsScaled ? p.cache.scales + head * p.cache.slots : nullptr),
        v_scales(kIsScaled ? k_scales + p.cache.K * p.cache.slots : nullptr) {}

  static constexpr bool kIsScaled = std::is_same_v<T, std::int8_t>;
  Index Slot(Index key) const { return Clamp(slots[key], 0, p.cache.slots - 1); }
  float KeyScale(Index slot) const { return kIsScaled ? k_scales[slot] : 1; }
  float ValueScale(Index slot) const { return kIsScaled ? v_scales[slot] : 1; }

  // Copies a query, scaled, and with the keys' Hadamard rotation if they have one.
  void CopyQuery(Index query, Index head, float* to) const {
    const float* from = p.q + (query * p.H + head) * E;
    const float scale = RotatesKeys(p.cache) ? p.scale / kRotation : p.scale;
    EachVector(0, E, [&](Index at, Index n) { Store(to + at, Load(from + at, n) * scale, n); });
    if (RotatesKeys(p.cache)) HadamardRotate(to, E);
  }
};

template <class T>
class PagedDecode {
 public:
  PagedDecode(const PagedAttention& p, Index query, Index key_head, Arena& arena)
      : kv_(p, query, query, key_head),
        query_(query),
        first_head_(key_head * (p.H / p.cache.K)),
        stride_(RoundUp(p.S, kStrip)),
        queries_(arena.Take(kMaxHeads * p.cache.E)),
        scores_(arena.Take(kMaxHeads * stride_)) {}

  void Run() {
    const Index end = first_head_ + kv_.p.H / kv_.p.cache.K;
    for (Index head = first_head_; head < end; head += kMaxHeads) {
      Attend<kMaxHeads>(head, Min(kMaxHeads, end - head));
    }
  }

 private:
  static constexpr int kMaxHeads = kRegisters / 8, kChunk = 4;  // vectors of a value at once

  template <int kHeads>
  void Attend(Index head, Index heads) {
    if constexpr (kHeads > 1) {
      if (heads < kHeads) return Attend<kHeads - 1>(head, heads);
    }
    const PagedAttention& p = kv_.p;
    const Index E = kv_.E;
    for (int h = 0; h < kHeads; ++h) kv_.CopyQuery(query_, head + h, queries_ + h * E);
    for (Index key = 0; key < kv_.size; key += kStrip) Score<kHeads>(key);
    float factors[kHeads];
    for (int h = 0; h < kHeads; ++h) {
      const float* bias = p.bias ? p.bias + (head + h + 1) * p.S - kv_.size : nullptr;
      factors[h] = Softmax(scores_ + h * stride_, bias);
    }
    float* const out = p.out + (query_ * p.H + head) * E;
    for (Index at = 0; at < E; at += kChunk * kLanes) {
      at + kChunk* kLanes <= E ? AddValues<kHeads, true>(at, factors, out)
                               : AddValues<kHeads, false>(at, factors, out);
    }
  }

  template <int kHeads>
  SUNFORMER_INLINE void Score(Index key) {
    const Index E = kv_.E, last = kv_.size - 1;
    Vec dots[kHeads][kStrip];
    for (Index r = 0; r < kStrip; ++r) {
      const Index slot = kv_.Slot(Min(key + r, last));
      const T* const k = kv_.k + slot * E;
      const T* const later = kv_.k + kv_.Slot(Min(key + r + kStrip, last)) * E;
      for (Index at = 0; at < E; at += 64 / sizeof(T)) {
        __builtin_prefetch(later + at, 0, 2);
        __builtin_prefetch(kv_.v + slot * E + at, 0, 2);
      }
      Vec sums[kHeads] = {};
      EachVector(0, E, [&](Index at, Index n) SUNFORMER_LAMBDA {
        const Vec x = Load(k + at, n);
        SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) {
          sums[h] = Fma(Load(queries_ + h * E + at, n), x, sums[h]);
        }
      });
      SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) dots[h][r] = sums[h] * kv_.KeyScale(slot);
    }
    for (int h = 0; h < kHeads; ++h) SumRows(dots[h], scores_ + h * stride_ + key);
  }

  // Turns scores into unnormalised weights in place, and returns one over their sum.
  float Softmax(float* scores, const float* bias) const {
    Vec lane_max = Splat(-kInfinity), totals = {};
    EachVector(0, kv_.size, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Vec x =
          MaskLanes(n, Load(scores + at) + (bias ? Load(bias + at, n) : Vec{}), -kInfinity);
      Store(scores + at, x);
      lane_max = Maximum(lane_max, x);
    });
    lane_max = AcrossLanes(lane_max, [](Vec a, Vec b, unsigned) { return Maximum(a, b); });
    for (Index at = 0; at < kv_.size; at += kLanes) {
      const Vec weights = Exp2((Load(scores + at) - lane_max) * kLog2E);
      Store(scores + at, weights);
      totals += weights;
    }
    return kv_.size ? 1 / Sum(totals) : 0;
  }

  template <int kHeads, bool kWhole>
  SUNFORMER_INLINE void AddValues(Index first, const float* factors, float* out) const {
    const Index E = kv_.E;
    const auto count = [&](int c) { return kWhole ? kLanes : E - first - c * kLanes; };
    Vec sums[kHeads][kChunk] = {};
    for (Index key = 0; key < kv_.size; ++key) {
      const Index slot = kv_.Slot(key);
      Vec weights[kHeads];
      SUNFORMER_UNROLL for (int h = 0; h < kHeads; ++h) {
        weights[h] = Splat(scores_[h * stride_ + key] * kv_.ValueScale(slot));
      }
      SUNFORMER_UNROLL for (int c = 0; c < kChunk; ++c) {
        const Vec x = Load(kv_.v + slot * E + first + c * kLanes, count(c));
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

  const CachedHead<T> kv_;
  const Index query_, first_head_, stride_;
  float *const queries_, *const scores_;
};

class PagedPrefill {
 public:
  PagedPrefill(const PagedAttention& p, Arena& arena)
      : p_(p),
        q_(arena.Take(kMaxPrefill * p.cache.E)),
        k_(arena.Take(Min(p.S, p.window + kMaxPrefill) * p.cache.E)),
        v_(arena.Take(Min(p.S, p.window + kMaxPrefill) * p.cache.E)),
        bias_(arena.Take(p.bias ? p.S + kMaxPrefill : 0)) {
    a_.dtype = DType::kFloat32, a_.B = a_.H = a_.K = a_.T = 1, a_.E = p.cache.E;
    a_.query_tile = kMaxPrefill, a_.key_tile = 8 * kPanel;
    a_.q = q_, a_.k = k_, a_.v = v_, a_.offsets = offsets_;
    a_.behind = p.window - 1, a_.scale = 1;
    a_.out = arena.Take(kMaxPrefill * a_.E);
    a_.peak = arena.Take(kMaxPrefill), a_.logsum = arena.Take(kMaxPrefill);
  }

  Forward<float> Task(Arena& arena) const { return {a_, 0, arena}; }

  template <class T>
  void Run(Index query, Index count, Index head, Arena& arena) {
    const CachedHead<T> kv(p_, query, query + count - 1, head / (p_.H / p_.cache.K));
    const Index E = a_.E;
    for (Index r = 0; r < count; ++r) kv.CopyQuery(query + r, head, q_ + r * E);
    for (Index key = 0; key < kv.size; ++key) {
      const Index slot = kv.Slot(key);
      const float k_scale = kv.KeyScale(slot), v_scale = kv.ValueScale(slot);
      EachVector(0, E, [&](Index at, Index n) SUNFORMER_LAMBDA {
        Store(k_ + key * E + at, Load(kv.k + slot * E + at, n) * k_scale, n);
        Store(v_ + key * E + at, Load(kv.v + slot * E + at, n) * v_scale, n);
      });
    }
    a_.T = count, a_.S = kv.size, offsets_[0] = kv.size - count;
    if (p_.bias) {  // the pass reads it for later keys too, before it hides them
      std::memcpy(bias_, p_.bias + (head + 1) * p_.S - kv.size, kv.size * sizeof(float));
      Zero(bias_ + kv.size, count);
      a_.bias = {bias_ + count - 1, 0, 0, -1, 1};
    }
    Task(arena).Run(false);
    for (Index r = 0; r < count; ++r) {
      const float* from = static_cast<float*>(a_.out) + r * E;
      std::memcpy(p_.out + ((query + r) * p_.H + head) * E, from, E * sizeof(float));
    }
  }

 private:
  const PagedAttention& p_;
  float *const q_, *const k_, *const v_, *const bias_;
  std::int32_t offsets_[2] = {};
  Attention a_ = {};
};

inline Index PagedScratch(const PagedAttention& p, bool has_prefill) {
  Arena decode(nullptr), prefill(nullptr);
  PagedDecode<float>(p, 0, 0, decode);
  if (has_prefill) PagedPrefill(p, prefill).Task(prefill);
  return Max(decode.used(), prefill.used());
}

inline void AttendDecode(const PagedAttention& p, Index query, Index key_head, float* scratch) {
  Arena arena(scratch);
  WithElement(p.cache, [&]<class T>(T) { PagedDecode<T>(p, query, key_head, arena).Run(); });
}

inline void AttendPrefill(const PagedAttention& p, Index query, Index count, Index head,
                          float* scratch) {
  Arena arena(scratch);
  PagedPrefill prefill(p, arena);
  WithElement(p.cache, [&]<class T>(T) { prefill.Run<T>(query, count, head, arena); });
}

inline constexpr PagedKernels kPagedKernels = {StoreToken, PagedScratch, AttendDecode,
                                               AttendPrefill};

}  // namespace sunformer::SUNFORMER_ISA
