// Flash attention's backward pass, as two kernels that each recompute the weights. In the first a
// block owns queries and sums their dq. In the second it owns keys and sums their dk and dv. That
// is seven matmuls where one kernel would need five, but no block adds to another's sums, so the
// bits are the same on every run. Only a bias that is shared gets its gradient by atomic additions.
#pragma once

#include "scores.cuh"

namespace sunformer::cuda {

// What the backward pass needs of one query.
struct alignas(16) Query {
  float peak;            // +inf if it sees nothing, so that its weights are 0
  float logsum;          // in base 2
  float mean;            // d_out . out - d_lse, which the softmax's gradient subtracts
  std::uint32_t stream;  // of its dropout bits
};

// Shared memory: two tiles of the block's own, two stages of two others, and two stages of Query.
template <int kWidth>
inline constexpr int kBackwardBytes = 6 * kTileBytes<kWidth> + 2 * kTile * sizeof(Query);

// Registers hold dk and dv for 128 columns, so two blocks share a wider head.
template <int kWidth>
inline constexpr int kKeyParts = kWidth > 128 ? 2 : 1;

// Turns x = q . k and d = d_out . v into the weights after dropout and the gradient of the scaled
// x. of(i) is entry i's Query.
template <bool kOwnsKeys, class Of>
SUNFORMER_DEVICE void Differentiate(const Problem& p, const View<kOwnsKeys>& view, int head,
                                    int tile, Of of, Square& x, Square& d) {
  std::uint32_t kept = 0;
  if (p.seeds) {
    kept = view.Kept(tile, [&](int i) { return of(i).stream; });
    EachEntry([&](int i) { d[i] = kept >> i & 1 ? d[i] * p.keep_scale : 0; });
  }
  EachEntry([&](int i) { d[i] -= of(i).mean; });
  // The bias is added after the softcap, so its gradient is taken before the slope is applied.
  Square slopes;
  view.Score(x, head, tile,
             [&](int i, float slope) { kOwnsKeys ? d[i] *= slope : slopes[i] = slope; });
  EachEntry([&](int i) {
    x[i] = Exp2((x[i] - of(i).peak) * kLog2E - of(i).logsum);
    d[i] *= x[i];
  });
  if constexpr (kOwnsKeys) {
    if (p.seeds) EachEntry([&](int i) { x[i] = kept >> i & 1 ? x[i] : 0; });
  } else {
    if (p.d_bias.data) {
      EachEntry([&](int i) {
        if (d[i] != 0) atomicAdd(view.At(p.d_bias, head, tile, i), d[i]);
      });
    }
    if (p.softcap) EachEntry([&](int i) { d[i] *= slopes[i]; });
  }
}

// The four threads of a row each take part of its d_out . out.
template <class T, int kWidth>
SUNFORMER_DEVICE Query Measure(const Problem& p, const View<false>& view, int head, int query) {
  const int row = min(query, int(p.T) - 1);
  const T* out = Head<T>(p.out, view.example, head, p.T, p.H, p.E).RowAt(row);
  const T* d_out = Head<T>(p.d_out, view.example, head, p.T, p.H, p.E).RowAt(row);
  float dot = 0;
  SUNFORMER_UNROLL
  for (int across = 0; across < kWidth; across += 16) {
    if (const int e = across + threadIdx.x % 4 * 4; e < p.E) {
      const Four a = Load(out + e), b = Load(d_out + e);
      dot += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    }
  }
  const Index at = (view.example * p.H + head) * p.T + row;
  const float peak = p.peak[at];
  const Query found = {peak == -INFINITY || query > row ? INFINITY : peak, p.logsum[at] * kLog2E,
                       OverLanes<Add, 4>(dot) - (p.d_lse ? p.d_lse[at] : 0),
                       view.Stream(head, query)};
  if (query == row && threadIdx.x % 4 == 0) reinterpret_cast<Query*>(p.queries)[at] = found;
  return found;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kWidth == 64 ? 3 : 2)
    AttendBackwardByQueries(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  constexpr int kBytes = kTileBytes<kWidth>;
  const Shared q = __cvta_generic_to_shared(memory), d_out = q + kBytes, stages = d_out + kBytes;

  const int tiles = TilesIn(p.T), H = p.H, head = blockIdx.x / tiles % H;
  const View<false> view(p, blockIdx.x / tiles / H, tiles - 1 - blockIdx.x % tiles);
  const auto own = [&](const void* array) {
    return Head<T>(array, view.example, head, p.T, H, p.E);
  };
  const int key_head = head / (H / int(p.K));
  const Head<T> k(p.k, view.example, key_head, p.S, p.K, p.E);
  const Head<T> v(p.v, view.example, key_head, p.S, p.K, p.E);
  const auto fetch = [&](int tile, int stage) {
    if (tile >= view.end) return;
    k.template FetchTile<kWidth>(stages + 2 * stage * kBytes, tile * kTile);
    v.template FetchTile<kWidth>(stages + (2 * stage + 1) * kBytes, tile * kTile);
  };

  int tile = view.First();
  if (tile < view.end) {
    own(p.q).template FetchTile<kWidth>(q, view.own);
    own(p.d_out).template FetchTile<kWidth>(d_out, view.own);
  }
  fetch(tile, 0);
  const Query rows[2] = {Measure<T, kWidth>(p, view, head, view.own + Row(0)),
                         Measure<T, kWidth>(p, view, head, view.own + Row(2))};
  Square dq[kWidth / 64] = {};
  for (int stage = 0, next; tile < view.end; tile = next, stage ^= 1) {
    next = view.From(tile + 1);
    const Shared keys = stages + 2 * stage * kBytes;
    AwaitFetches();
    Square x, d;
    Compare<T, kWidth>(x, q, keys);
    Compare<T, kWidth>(d, d_out, keys + kBytes);
    fetch(next, stage ^ 1);
    Differentiate(p, view, head, tile, [&](int i) { return rows[Half(i)]; }, x, d);
    Operand d_scores;
    Round<T>(d_scores, d);
    Mix<T>(dq, d_scores, keys);
  }
  own(p.dq).Write(dq, view.own, 0, {p.scale, p.scale});
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kWidth == 64 ? 3 : 2)
    AttendBackwardByKeys(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  constexpr int kBytes = kTileBytes<kWidth>, kParts = kKeyParts<kWidth>;
  constexpr int kPanels = kWidth / 64 / kParts;
  const Shared k = __cvta_generic_to_shared(memory), v = k + kBytes, stages = v + kBytes;
  const Query* columns = reinterpret_cast<const Query*>(memory + 6 * kBytes);

  const int block = blockIdx.x / kParts, panel = blockIdx.x % kParts * kPanels;
  const int tiles = TilesIn(p.S), K = p.K, key_head = block / tiles % K, group = int(p.H) / K;
  const View<true> view(p, block / tiles / K, block % tiles);
  const auto own = [&](const void* array) {
    return Head<T>(array, view.example, key_head, p.S, K, p.E);
  };
  const auto fetch = [&](int head, int tile, int stage) {
    const Shared to = stages + 2 * stage * kBytes;
    const int first = tile * kTile, query = first + threadIdx.x;
    Head<T>(p.q, view.example, head, p.T, p.H, p.E).template FetchTile<kWidth>(to, first);
    Head<T>(p.d_out, view.example, head, p.T, p.H, p.E)
        .template FetchTile<kWidth>(to + kBytes, first);
    if (threadIdx.x < kTile) {
      Fetch(__cvta_generic_to_shared(columns + stage * kTile + threadIdx.x),
            p.queries + (view.example * p.H + head) * p.T + query, query < p.T);
    }
  };

  // It visits the same tiles for each query head of its group.
  const int first = view.First(), last_head = (key_head + 1) * group;
  int head = first < view.end ? key_head * group : last_head, tile = first;
  if (head < last_head) {
    own(p.k).template FetchTile<kWidth>(k, view.own);
    own(p.v).template FetchTile<kWidth>(v, view.own);
    fetch(head, tile, 0);
  }
  Square dk[kPanels] = {}, dv[kPanels] = {};
  for (int stage = 0; head < last_head; stage ^= 1) {
    int next = view.From(tile + 1), next_head = head;
    if (next >= view.end) next = first, ++next_head;
    const Shared q = stages + 2 * stage * kBytes, d_out = q + kBytes;
    AwaitFetches();
    Square x, d;
    Compare<T, kWidth>(x, k, q);
    Compare<T, kWidth>(d, v, d_out);
    if (next_head < last_head) fetch(next_head, next, stage ^ 1);
    Differentiate(
        p, view, head, tile, [&](int i) { return columns[stage * kTile + Column(i)]; }, x, d);
    Operand weights, d_scores;
    Round<T>(weights, x);
    Round<T>(d_scores, d);
    Mix<T>(dv, weights, d_out + panel * kPanelBytes);
    Mix<T>(dk, d_scores, q + panel * kPanelBytes);
    tile = next, head = next_head;
  }
  own(p.dk).Write(dk, view.own, panel, {p.scale, p.scale});
  own(p.dv).Write(dv, view.own, panel, {p.keep_scale, p.keep_scale});
}

}  // namespace sunformer::cuda
