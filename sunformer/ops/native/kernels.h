// What the kernels compute on, as plain pointers and sizes. Nothing here knows about XLA.
//
// kernels.cc is compiled once per instruction set. It must not instantiate functions of the
// standard library: the linker keeps one copy of each, and that might be the AVX-512 one.
#pragma once

#include <cstdint>

namespace sunformer {

using Index = std::int64_t;

// Scores are computed on strips of 16 queries against panels of 64 keys, so that the keys that
// one query sees in a panel are the bits of one word.
inline constexpr Index kStrip = 16;
inline constexpr Index kPanel = 64;

enum class DType { kFloat32, kBFloat16, kFloat16 };

// An array indexed by (example, head, query, key). A stride of 0 broadcasts that axis.
template <class T>
struct Broadcast {
  T* data;  // null when the option is absent
  Index example, head, query, key;
};

// B examples, T queries, S keys, H query heads, K key heads of size E. Arrays are row-major.
struct Attention {
  DType dtype;  // of every void pointer below
  Index B, T, S, H, K, E;
  Index query_tile;  // queries in a forward task; a multiple of kStrip
  Index key_tile;    // keys held in fast memory at once; a multiple of kPanel

  const void *q, *k, *v;        // (B, T, H, E), (B, S, K, E), (B, S, K, E)
  const std::int32_t* offsets;  // (B, 2): positions of the first query and the first key
  Index behind, ahead;          // a query at p sees keys at p - behind ... p + ahead
  const std::int32_t *q_segments, *k_segments;  // (B, T), (B, S), or null
  Broadcast<const std::uint8_t> mask;
  Broadcast<const float> bias;
  float scale, softcap;        // a softcap of 0 is none
  const std::uint32_t* seeds;  // (B, H), or null for no dropout
  std::uint32_t drop_below;    // a weight is dropped when its random bits are below this
  float keep_scale;

  // Written by the forward pass and read by the backward pass.
  void* out;             // (B, T, H, E)
  float *peak, *logsum;  // (B, H, T): the log-sum-exp is their sum

  // The backward pass alone.
  const void* d_out;
  const float* d_lse;  // (B, H, T), or null for zeros
  void *dq, *dk, *dv;
  Broadcast<float> d_bias;  // added to; never broadcast over keys
  float* dq_partial;        // (B, T, H, E): carries dq from one key tile to the next
  float* means;             // (B, H, T): carries each row's d_out . out along with it
  Index* progress;          // a counter per task, starting at 0
};

// One pass, cut into tasks. Tasks may run at once on any threads, provided that they are started
// in order: a task may wait for an earlier one. The result does not depend on who runs what.
struct Pass {
  Index tasks;
  Index scratch_floats;  // per thread, aligned to 64 bytes
  // `more` says that this thread will run task + 1 next, so its inputs are worth fetching.
  void (*run)(const Attention&, Index task, bool more, float* scratch);
};

struct Kernels {
  Pass (*forward)(const Attention&);
  Pass (*backward)(const Attention&);
  // Runs multiply-adds on registers alone and returns how many FLOPs that was.
  double (*multiply_add)(DType, Index iterations);
};

// Gives up the core for a moment.
void Yield();

}  // namespace sunformer
