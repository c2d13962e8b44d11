// What the kernels compute on, as plain pointers and sizes. Nothing here knows about XLA.
//
// kernels.cc and int8_kernels.cc are compiled once per instruction set. They must not instantiate
// functions of the standard library: the linker keeps one copy of each, and that might be the
// AVX-512 one.
#pragma once

#include <cstdint>

namespace sunformer {

using Index = std::int64_t;

// Scores are computed on strips of 16 queries against panels of 64 keys, so that the keys that
// one query sees in a panel are the bits of one word.
inline constexpr Index kStrip = 16;
inline constexpr Index kPanel = 64;

enum class DType { kFloat32, kBFloat16, kFloat16 };

// An array indexed by (example, head, query, key). A stride of 0 broadcasts that axis. A bias by
// distance has a stride of -1 for queries, so each query reads the same row one place earlier.
template <class T>
struct Broadcast {
  T* data;  // null when the option is absent
  Index example, head, query, key;
};

// The keys [first, end) that a row of a mask shows. `first` is -1 if they are not one run.
struct KeyRun {
  std::int32_t first, end;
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
  const KeyRun* mask_runs;  // one for each row of the mask, or null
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
  Index d_bias_tile;        // by distance, tiles of keys overlap, so each has a row, this far apart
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

// A matmul: out (M, N) = a (M, K) b (K, N) + bias + addend, summed in float32 in an order that only
// depth_tile and `gemv` change. A task owns a tile of out.
struct Matmul {
  DType dtype, out_dtype;
  Index M, N, K;
  Index row_tile, column_tile, depth_tile;  // multiples of kGemmRows, kPanel and kPanel
  bool gemv;                                // few rows: a task takes all of them, and all the depth
  const void *a, *b;
  bool a_transposed, b_transposed;  // stored as (K, M), and as (N, K)
  const float *bias, *addend;       // (N) and (M, N), or null; addend may be out itself
  void* out;
  float* b_sums;  // (N), or null: b summed over K, which is a bias's gradient
  bool lower;     // only the lower triangle of out is wanted; in floats, and not as a GEMV

  // In int8 alone. There b is an Int8Pack's words, and depth_tile a multiple of kInt8Block.
  const float* b_scales;
  bool rotated;
  const std::uint8_t* steps;  // null, unless b has 4 bits to a value: see `PackedPanel`
};
inline constexpr Index kGemmRows = 32, kGemvRows = 16;

// So many values along the summed axis share an int8 scale, and so many are rotated together.
inline constexpr Index kInt8Block = 1024, kRotation = 64;

// A's rows or B's columns, before they are quantized.
struct Int8Operand {
  DType dtype;
  const void* data;
  Index lines, depth;
  bool down;     // stored as (depth, lines)
  bool rotated;  // by a Hadamard matrix, before rounding
};

// B, quantized and laid out for one instruction set. Lines are padded to a multiple of kPanel.
struct Int8Pack {
  Int8Operand b;
  std::int32_t* words;  // lines x depth / 4, with depth padded to a multiple of kRotation
  float* scales;        // (blocks, lines)
  float* sums;          // as `b_sums` above
};

// One layer's KV cache: keys and values, each (K, slots, E). In int8 each has a scale, and keys get
// a Hadamard rotation if E is a multiple of kRotation.
struct KvCache {
  Index K, slots, E;
  DType dtype;  // unless there are scales
  void *k, *v;
  float* scales;  // (2, K, slots), or null
};

// T queries against a KV cache. Query t sees the first ends[t] slots in row rows[t] of the block
// table.
struct PagedAttention {
  KvCache cache;
  Index T, H, S;
  const float* q;                           // (T, H, E)
  const std::int32_t *table, *rows, *ends;  // (rows, S), (T), (T)
  const float* bias;                        // (H, S), or null; the last is for the last key seen
  Index window;                             // only so many of the last are seen
  float scale;
  float* out;  // (T, H, E)
};
inline constexpr Index kMaxPrefill = 128;

// LayerNorm or RMSNorm with a residual: sum = x + y, and out = standardised(sum) * gain + bias, on
// rows of `width`.
struct Norm {
  Index width;
  bool centred;  // false for RMS norm
  float epsilon;
  DType y_dtype;
  const float *x, *gain, *bias;  // bias may be null
  const void* y;                 // may be null, and then sum is not written
  float* sum;
  DType out_dtype;  // of out, and of d_out
  void* out;

  // The backward pass, in which x is the sum.
  const void* d_out;
  const float* d_sum;  // may be null
  float* dx;
  void* dy;  // dx again, rounded to y's dtype; may be null
};

enum class Function { kGelu, kGeluTanh, kSilu, kRelu, kRelu2 };

// out = function(x) * gate. With d_out, it writes the gradients instead.
struct Activation {
  DType dtype;  // of x and the gate
  bool wide;    // whether the others are float32 instead
  Function function;
  const void *x, *gate, *d_out;  // the last two may be null
  void *out, *d_gate;            // out is dx in the backward pass
};

// Softmax cross-entropy: each row's loss, and its gradient weight * (softmax - one-hot target).
struct CrossEntropy {
  Index classes;
  const float *logits, *weights;
  const std::int32_t* targets;
  float* losses;
  DType dtype;
  void* d_logits;       // may be null, or logits itself
  bool without_target;  // d_logits is 0 at the target
};

// The settings of one step, in the order that ops/adamw.py gives them.
struct AdamW {
  float b1, b2, rest1, rest2;  // rest is 1 - b, rounded once
  float epsilon, weight_decay, rate, correction1, correction2, grad_scale, skip;
};

struct AdamLeaf {
  const float *gradient, *weights;
  float *update, *mu, *nu;  // update may be the gradient itself
  float decay_factor;       // of the settings' weight decay
};

// Muon's orthogonalization of one matrix: `steps` of x = a x + b (x x^T) x + c (x x^T)^2 x.
struct NewtonSchulz {
  Index rows, columns, steps;
  float a, b, c;
  float epsilon;  // is added to the Frobenius norm, by which x is first divided
  const float* x;
  float* out;
};

struct PagedKernels {
  // Puts one token's keys and values, each (K, E), in a slot.
  void (*store)(const KvCache&, const float* k, const float* v, Index slot, float* scratch);
  Index (*scratch)(const PagedAttention&, bool has_prefill);
  // Attends for one query, in all the heads that share a key head.
  void (*decode)(const PagedAttention&, Index query, Index key_head, float* scratch);
  // Attends for up to kMaxPrefill queries in one head, each of which sees one slot more than the
  // last.
  void (*prefill)(const PagedAttention&, Index query, Index count, Index head, float* scratch);
};

// Those that take `first` and `end` work on that range of rows or elements.
struct Kernels {
  Pass (*forward)(const Attention&);
  Pass (*backward)(const Attention&);
  Pass (*single_query)(const Attention&);
  Index (*matmul_scratch)(const Matmul&);
  void (*matmul)(const Matmul&, Index row, Index column, float* scratch);
  void (*norm)(const Norm&, Index first, Index end);
  // Adds the gradients of the gain and the bias to `sums`, shaped (2, width).
  void (*norm_backward)(const Norm&, Index first, Index end, float* sums);
  void (*activation)(const Activation&, Index first, Index end);
  void (*cross_entropy)(const CrossEntropy&, Index first, Index end, float* scratch);
  void (*adamw)(const AdamW&, const AdamLeaf&, Index first, Index end);
  Index (*newton_schulz_scratch)(const NewtonSchulz&);
  void (*newton_schulz)(const NewtonSchulz&, float* scratch);
  std::int32_t (*amax_bits)(DType, const void* array, Index first, Index end);
  // Returns the index of the first maximum, or -1 if that is not finite or there is a NaN.
  std::int32_t (*argmax)(const float* logits, Index size);
  // Runs multiply-adds on registers alone and returns how many FLOPs that was.
  double (*multiply_add)(DType, Index iterations);
  PagedKernels paged;
};

struct Int8Kernels {
  Index (*pack_scratch)(const Int8Pack&);
  void (*pack)(const Int8Pack&, Index first, Index end, float* scratch);  // `first` starts a panel
  Index (*matmul_scratch)(const Matmul&);
  void (*matmul)(const Matmul&, Index row, Index column, float* scratch);
  double (*multiply_add)(Index iterations);
  Index panel_width;  // columns of B in a micro-panel
  bool offset;        // whether they have 128 added
  // GEMV: a thread quantizes the few rows into its scratch, then multiplies by any micro-panels.
  Index (*gemv_scratch)(const Matmul&);
  void (*gemv_quantize)(const Matmul&, float* scratch);
  void (*gemv_panel)(const Matmul&, Index column, float* scratch);
};

// Gives up the core for a moment.
void Yield();

}  // namespace sunformer
