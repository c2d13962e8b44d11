// Reads an attention call's buffers into an `Attention`, for the CPU's kernels and the GPU's.
#pragma once

#include "buffers.h"

namespace sunformer {

template <class T>
Broadcast<T> TakeBroadcast(Buffers& buffers, const char* name, ffi::DataType dtype,
                           const Attention& a) {
  if (buffers.SkipAbsent(name)) return {};
  const Index full[] = {a.B, a.H, a.T, a.S};
  Index shape[4], strides[4], stride = 1;
  for (int axis = 3; axis >= 0; --axis) {
    shape[axis] = buffers.Dimension(name, axis) == 1 ? 1 : full[axis];
    strides[axis] = shape[axis] == 1 ? 0 : stride;
    stride *= shape[axis];
  }
  T* data = buffers.Take<T>(name, dtype, {shape[0], shape[1], shape[2], shape[3]});
  return {data, strides[0], strides[1], strides[2], strides[3]};
}

// Takes a relative position bias shaped (B or 1, H or 1, rows, T + S - 1). The last axis runs from
// the first key of the last query to the last key of the first.
template <class T>
Broadcast<T> TakeByDistance(Buffers& buffers, const char* name, Index rows, const Attention& a) {
  if (buffers.SkipAbsent(name)) return {};
  const Index examples = buffers.Dimension(name, 0) == 1 ? 1 : a.B, length = a.T + a.S - 1;
  const Index heads = buffers.Dimension(name, 1) == 1 ? 1 : a.H, head = rows * length;
  T* data = buffers.Take<T>(name, ffi::F32, {examples, heads, rows, length});
  return {data + a.T - 1, examples == 1 ? 0 : heads * head, heads == 1 ? 0 : head, -1, 1};
}

// The buffers that both passes start with: the inputs, the options, and the forward pass's results.
struct AttentionCall {
  Attention a = {};
  ffi::DataType dtype;
  bool by_distance;

  AttentionCall(Buffers& buffers, const ffi::Dictionary& attributes, bool by_distance = false)
      : dtype(buffers.Peek("q").element_type()), by_distance(by_distance) {
    TakeInputs(buffers);
    ReadAttributes(attributes);
    a.out = TakeLikeQ(buffers, "out");
    a.peak = buffers.Take<float>("peak", ffi::F32, {a.B, a.H, a.T});
    a.logsum = buffers.Take<float>("logsum", ffi::F32, {a.B, a.H, a.T});
  }

  // Takes the rest of the backward pass's operands, and its results.
  void TakeGradients(Buffers& buffers) {
    a.d_out = TakeLikeQ(buffers, "d_out");
    a.d_lse = buffers.TakeOptional<float>("d_lse", ffi::F32, {a.B, a.H, a.T});
    const auto zeros = TakeBiasGradient(buffers, "zeros");
    a.dq = TakeLikeQ(buffers, "dq");
    a.dk = TakeLikeK(buffers, "dk");
    a.dv = TakeLikeK(buffers, "dv");
    a.d_bias = TakeBiasGradient(buffers, "d_bias");
    a.d_bias_tile = by_distance ? a.T + a.S - 1 : 0;
    Require(zeros.data == a.d_bias.data, "d_bias", "must alias its zeros");
  }

 private:
  Broadcast<float> TakeBiasGradient(Buffers& buffers, const char* name) const {
    return by_distance ? TakeByDistance<float>(buffers, name, CeilDiv(a.S, a.key_tile), a)
                       : TakeBroadcast<float>(buffers, name, ffi::F32, a);
  }
  void* TakeLikeQ(Buffers& buffers, const char* name) const {
    return buffers.Take(name, dtype, {a.B, a.T, a.H, a.E});
  }
  void* TakeLikeK(Buffers& buffers, const char* name) const {
    return buffers.Take(name, dtype, {a.B, a.S, a.K, a.E});
  }

  void TakeInputs(Buffers& buffers) {
    a.dtype = FloatType("q", dtype);
    a.B = buffers.Dimension("q", 0), a.T = buffers.Dimension("q", 1);
    a.H = buffers.Dimension("q", 2), a.E = buffers.Dimension("q", 3);
    a.q = TakeLikeQ(buffers, "q");
    a.S = buffers.Dimension("k", 1), a.K = buffers.Dimension("k", 2);
    Require(std::min({a.B, a.T, a.S, a.H, a.K, a.E}) > 0, "q and k", "must not be empty");
    Require(a.H % a.K == 0, "k's heads", "must divide q's");
    a.k = TakeLikeK(buffers, "k");
    a.v = TakeLikeK(buffers, "v");
    a.bias = by_distance ? TakeByDistance<const float>(buffers, "bias", 1, a)
                         : TakeBroadcast<const float>(buffers, "bias", ffi::F32, a);
    a.offsets = buffers.Take<std::int32_t>("offsets", ffi::S32, {a.B, 2});
    a.q_segments = buffers.TakeOptional<std::int32_t>("q_segments", ffi::S32, {a.B, a.T});
    a.k_segments = buffers.TakeOptional<std::int32_t>("k_segments", ffi::S32, {a.B, a.S});
    Require(!a.q_segments == !a.k_segments, "q_segments and k_segments", "come together");
    a.mask = TakeBroadcast<const std::uint8_t>(buffers, "mask", ffi::PRED, a);
    a.seeds = buffers.TakeOptional<std::uint32_t>("seeds", ffi::U32, {a.B, a.H});
  }

  void ReadAttributes(const ffi::Dictionary& attributes) {
    a.behind = Attribute<Index>(attributes, "behind");
    a.ahead = Attribute<Index>(attributes, "ahead");
    Require(a.behind >= 0 && a.ahead >= 0, "behind and ahead", "must not be negative");
    a.scale = Attribute<float>(attributes, "scale");
    a.softcap = Attribute<float>(attributes, "softcap");
    a.drop_below = Attribute<std::uint32_t>(attributes, "drop_below");
    a.keep_scale = Attribute<float>(attributes, "keep_scale");
  }
};

}  // namespace sunformer
