// XLA FFI handlers for decoding: writes to the KV cache, paged attention, and sampling.
#include <cmath>
#include <numeric>

#include "handler.h"

namespace sunformer {
namespace {

constexpr Index kMinPrefill = 8;

KvCache TakeKvCache(Buffers& buffers) {
  KvCache p = {};
  p.K = buffers.Dimension("k", 0), p.slots = buffers.Dimension("k", 1);
  p.E = buffers.Dimension("k", 2);
  Require(buffers.Peek("k").element_count(), "k", "must not be empty");
  const bool is_scaled = buffers.Peek("k").element_type() == ffi::S8;
  const ffi::DataType dtype = is_scaled ? ffi::S8 : buffers.PeekFloat("k", p.dtype);
  p.k = buffers.Take("k", dtype, {p.K, p.slots, p.E});
  p.v = buffers.Take("v", dtype, {p.K, p.slots, p.E});
  p.scales = buffers.TakeOptional<float>("scales", ffi::F32, {2, p.K, p.slots});
  Require(is_scaled == !!p.scales, "scales", "come with int8");
  return p;
}

// Writes new keys and values to the KV cache. A token whose slot is past the end is left out.
ffi::Future StoreKv(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  const KvCache p = TakeKvCache(buffers);
  const Index T = buffers.Dimension("slots", 0);
  const auto* slots = buffers.Take<std::uint32_t>("slots", ffi::S32, {T});
  const float* k = buffers.Take<float>("new k", ffi::F32, {T, p.K, p.E});
  const float* v = buffers.Take<float>("new v", ffi::F32, {T, p.K, p.E});
  const KvCache result = TakeKvCache(buffers);
  Require(result.k == p.k && result.v == p.v && result.scales == p.scales, "results", "must alias");
  const Index size = p.K * p.E;
  return RunRanges(pool, T, CeilDiv(kTaskElements, size), p.E,
                   [=, run = KernelsFor(attributes).paged.store](Index t, Index end, float* row) {
                     for (; t < end; ++t) {
                       if (slots[t] < p.slots) run(p, k + t * size, v + t * size, slots[t], row);
                     }
                   });
}

struct PagedTask {
  Index query, count, head;  // a key head in decode, and a query head in prefill
};

// Splits the queries into runs of consecutive positions, for prefill, and single ones, for decode.
std::vector<PagedTask> PagedTasks(const PagedAttention& p) {
  std::vector<PagedTask> tasks;
  for (Index t = 0, count; t < p.T; t += count) {
    const auto follows = [&](Index u) {
      return p.rows[u] == p.rows[t] && p.ends[u] - p.ends[t] == u - t;
    };
    for (count = 1; count < std::min(kMaxPrefill, p.T - t) && follows(t + count);) ++count;
    if (count < kMinPrefill || !p.ends[t]) count = 1;
    for (Index head = 0; head < (count > 1 ? p.H : p.cache.K); ++head) {
      tasks.push_back({t, count, head});
    }
  }
  return tasks;
}

ffi::Future Attend(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  PagedAttention p = {};
  p.cache = TakeKvCache(buffers);
  p.T = buffers.Dimension("q", 0), p.H = buffers.Dimension("q", 1);
  Require(p.T && p.H && p.H % p.cache.K == 0, "q", "must have a multiple of k's heads");
  p.q = buffers.Take<float>("q", ffi::F32, {p.T, p.H, p.cache.E});
  const auto [rows, S] = Shape(buffers, "table");
  p.S = S;
  p.table = buffers.Take<std::int32_t>("table", ffi::S32, {rows, S});
  p.rows = buffers.Take<std::int32_t>("rows", ffi::S32, {p.T});
  p.ends = buffers.Take<std::int32_t>("ends", ffi::S32, {p.T});
  p.bias = buffers.TakeOptional<float>("bias", ffi::F32, {p.H, S});
  p.out = buffers.Take<float>("out", ffi::F32, {p.T, p.H, p.cache.E});
  p.window = Attribute<Index>(attributes, "window");
  p.scale = Attribute<float>(attributes, "scale");
  Require(0 < p.window && p.window <= S, "window", "must be from 1 to the table's width");
  Index seen = 0;
  for (Index t = 0; t < p.T; seen += std::min<Index>(p.ends[t++], p.window)) {
    Require(0 <= p.rows[t] && p.rows[t] < rows, "rows", "must be in the table");
    Require(0 <= p.ends[t] && p.ends[t] <= S, "ends", "must be in the table");
  }

  const std::vector<PagedTask> tasks = PagedTasks(p);
  const bool has_prefill = std::ranges::any_of(tasks, [](PagedTask x) { return x.count > 1; });
  const PagedKernels& kernels = KernelsFor(attributes).paged;
  return RunOnSpinPool(
      pool, seen * p.H * p.cache.E / (kTaskElements / 2), tasks.size(),
      kernels.scratch(p, has_prefill), [](float*) {},
      [&](Index task, float* scratch) {
        const auto [query, count, head] = tasks[task];
        count > 1 ? kernels.prefill(p, query, count, head, scratch)
                  : kernels.decode(p, query, head, scratch);
      });
}

// Tokens ordered from the likeliest down, by a lazy partial sort.
class Ranking {
 public:
  Ranking(const float* logits, Index size) : logits_(logits), order_(size) {
    std::iota(order_.begin(), order_.end(), 0);
  }

  std::int32_t operator[](Index rank) {
    if (rank == sorted_) {
      const auto precedes = [&](int a, int b) {
        return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b);
      };
      sorted_ = std::min<Index>(8 * rank + 64, order_.size());
      std::partial_sort(order_.begin() + rank, order_.begin() + sorted_, order_.end(), precedes);
    }
    return order_[rank];
  }

 private:
  const float* logits_;
  std::vector<std::int32_t> order_;
  Index sorted_ = 0;
};

// Temperature, top-k and top-p (nucleus) sampling, as in ops/sampling.py.
struct Sampler {
  float temperature, top_k, top_p;

  std::int32_t Sample(const float* logits, Index size, float peak, float uniform) const {
    const auto weight = [&](Index token) { return std::exp((logits[token] - peak) / temperature); };
    // Returns the rank at which the sum of the weights first passes `mass`, and that sum.
    const auto walk = [&](auto&& tokens, Index end, double mass) {
      double sum = 0;
      Index rank = 0, last = 0;
      for (; rank < end && sum <= mass; ++rank) {
        if (const float w = weight(tokens(rank)); w > 0) sum += w, last = rank;
      }
      return std::pair(last, sum);
    };
    const auto in_order = [](Index token) { return token; };
    if (!top_k && !top_p)
      return walk(in_order, size, uniform * walk(in_order, size, INFINITY).second).first;

    Ranking ranking(logits, size);
    const auto ranked = [&](Index rank) { return ranking[rank]; };
    const Index end = top_k && top_k < size ? Index(top_k) : size;
    double total =
        (end < size ? walk(ranked, end, INFINITY) : walk(in_order, size, INFINITY)).second;
    if (top_p) total = walk(ranked, end, std::nextafter(top_p * total, 0.0)).second;
    return ranking[walk(ranked, end, uniform * total).first];
  }
};

ffi::Future Sample(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  const auto [rows, width] = Shape(buffers, "logits");
  const Index size = Attribute<Index>(attributes, "size");
  Require(0 < size && size <= width, "size", "must be from 1 to the logits' width");
  const float* logits = buffers.Take<float>("logits", ffi::F32, {rows, width});
  const float* uniforms = buffers.Take<float>("draws", ffi::F32, {rows});
  const float* settings = buffers.Take<float>("settings", ffi::F32, {3});
  auto* tokens = buffers.Take<std::int32_t>("tokens", ffi::S32, {rows});
  const Sampler sampler = {settings[0], settings[1], settings[2]};
  return RunOnSpinPool(
      pool, rows * size / kTaskElements, rows, 0, [](float*) {},
      [&, size, width = width, argmax = KernelsFor(attributes).argmax](Index row, float*) {
        const float* row_logits = logits + row * width;
        tokens[row] = argmax(row_logits, size);
        if (tokens[row] < 0 || !sampler.temperature) return;
        tokens[row] = sampler.Sample(row_logits, size, row_logits[tokens[row]], uniforms[row]);
      });
}

}  // namespace
}  // namespace sunformer

SUNFORMER_HANDLER(SunformerStore, StoreKv);
SUNFORMER_HANDLER(SunformerAttendPaged, Attend);
SUNFORMER_HANDLER(SunformerChoose, Sample);
