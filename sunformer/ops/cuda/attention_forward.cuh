// Flash attention's forward pass. A block keeps one tile of a head's queries, and folds tiles of
// keys into their online softmax. The next tile is prefetched while this one is multiplied, and the
// several blocks on a multiprocessor fill each other's waits.
#pragma once

#include "scores.cuh"

namespace sunformer::cuda {

// Shared memory: the queries, and two stages of keys and values.
template <int kWidth>
inline constexpr int kForwardBytes = 5 * kTileBytes<kWidth>;

template <class T, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kWidth == 64 ? 4 : 2)
    AttendForward(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  constexpr int kBytes = kTileBytes<kWidth>;
  const Shared queries = __cvta_generic_to_shared(memory), stages = queries + kBytes;

  // Under causality the last queries have the most to do, so they start first.
  const int tiles = TilesIn(p.T), H = p.H, head = blockIdx.x / tiles % H;
  const View<false> view(p, blockIdx.x / tiles / H, tiles - 1 - blockIdx.x % tiles);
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
    Head<T>(p.q, view.example, head, p.T, H, p.E).template FetchTile<kWidth>(queries, view.own);
  }
  fetch(tile, 0);
  Square out[kWidth / 64] = {};
  float peak[2] = {-INFINITY, -INFINITY}, total[2] = {};
  for (int stage = 0, next; tile < view.end; tile = next, stage ^= 1) {
    next = view.From(tile + 1);
    AwaitFetches();
    Square x;
    Compare<T, kWidth>(x, queries, stages + 2 * stage * kBytes);
    fetch(next, stage ^ 1);
    view.Score(x, head, tile, [](int, float) {});

    float shift[2] = {peak[0], peak[1]}, decay[2];
    EachEntry([&](int i) { shift[Half(i)] = fmaxf(shift[Half(i)], x[i]); });
    SUNFORMER_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float highest = OverLanes<Larger, 4>(shift[h]);
      shift[h] = highest == -INFINITY ? 0 : highest;
      decay[h] = Exp2((peak[h] - shift[h]) * kLog2E);
      peak[h] = highest;
      total[h] *= decay[h];
    }
    EachEntry([&](int i) {
      x[i] = Exp2((x[i] - shift[Half(i)]) * kLog2E);
      total[Half(i)] += x[i];
      SUNFORMER_UNROLL
      for (Square& panel : out) panel[i] *= decay[Half(i)];
    });
    if (p.seeds) {
      const auto kept =
          view.Kept(tile, [&](int i) { return view.Stream(head, view.own + Row(i)); });
      EachEntry([&](int i) { x[i] = kept >> i & 1 ? x[i] : 0; });
    }

    Operand weights;
    Round<T>(weights, x);
    Mix<T>(out, weights, stages + (2 * stage + 1) * kBytes);
  }

  float factors[2];
  SUNFORMER_UNROLL
  for (int h = 0; h < 2; ++h) {
    const float sum = OverLanes<Add, 4>(total[h]), divisor = sum == 0 ? 1 : sum;
    factors[h] = p.keep_scale / divisor;
    if (const int query = view.own + Row(2 * h); query < p.T && threadIdx.x % 4 == 0) {
      const Index at = (view.example * p.H + head) * p.T + query;
      p.peak[at] = peak[h];
      p.logsum[at] = __logf(divisor);
    }
  }
  Head<T>(p.out, view.example, head, p.T, H, p.E).Write(out, view.own, 0, factors);
}

}  // namespace sunformer::cuda
