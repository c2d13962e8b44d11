// XLA FFI handlers for flash attention on a GPU. They take the CPU handlers' buffers, and a few
// more.
#include "../native/attention_call.h"
#include "attention_backward.cuh"
#include "attention_forward.cuh"
#include "handler.cuh"

namespace sunformer::cuda {
namespace {

// An attention call's buffers. The bounds on segments come first, and are shaped by q and k, which
// come next.
struct Call {
  ffi::AnyBuffer q_bounds, k_bounds;
  AttentionCall common;

  Call(Buffers& buffers, const ffi::Dictionary& attributes)
      : q_bounds(buffers.TakeAny("q_bounds")),
        k_bounds(buffers.TakeAny("k_bounds")),
        common(buffers, attributes) {}

  Problem Checked() const {
    const Attention& a = common.a;
    Require(a.dtype != DType::kFloat32, "q", "must be bfloat16 or float16");
    Require(a.E % 8 == 0 && a.E <= 256, "the head size", "must be a multiple of 8, up to 256");
    Require(std::max({a.T, a.S, 16 * a.H * a.E}) < 1 << 29, "q and k", "are too large");
    const auto bounds = [&](const ffi::AnyBuffer& buffer, Index length) {
      const std::size_t count = a.q_segments ? a.B * CeilDiv(length, kTile) * 2 : 0;
      Require(buffer.element_count() == count && (!count || buffer.element_type() == ffi::S32),
              "bounds", "must be two int32 for each tile of segments");
      return static_cast<const int2*>(buffer.untyped_data());
    };
    return {a, bounds(q_bounds, a.T), bounds(k_bounds, a.S), nullptr};
  }
};

// Calls run with a value of the arrays' type, and the narrowest tile that holds a head.
template <class Run>
void WithShape(const Problem& p, Run run) {
  const auto with_width = [&](auto type) {
    if (p.E <= 64) return run(type, std::integral_constant<int, 64>{});
    if (p.E <= 128) return run(type, std::integral_constant<int, 128>{});
    run(type, std::integral_constant<int, 256>{});
  };
  p.dtype == DType::kBFloat16 ? with_width(nv_bfloat16{}) : with_width(half{});
}

void Forward(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Problem p = Call(buffers, attributes).Checked();
  WithShape(p, [&](auto type, auto width) {
    constexpr int kWidth = decltype(width)::value;
    Launch(AttendForward<decltype(type), kWidth>, p.B * p.H * CeilDiv(p.T, kTile), kTileThreads,
           kForwardBytes<kWidth>, stream, p);
  });
}

void Backward(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary& attributes) {
  Call call(buffers, attributes);
  call.common.TakeGradients(buffers);
  Problem p = call.Checked();
  p.queries = buffers.Take<float4>("queries", ffi::F32, {p.B, p.H, p.T, 4});
  WithShape(p, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int kWidth = decltype(width)::value;
    Launch(AttendBackwardByQueries<T, kWidth>, p.B * p.H * CeilDiv(p.T, kTile), kTileThreads,
           kBackwardBytes<kWidth>, stream, p);
    Launch(AttendBackwardByKeys<T, kWidth>, p.B * p.K * CeilDiv(p.S, kTile) * kKeyParts<kWidth>,
           kTileThreads, kBackwardBytes<kWidth>, stream, p);
  });
}

}  // namespace
}  // namespace sunformer::cuda

SUNFORMER_CUDA_HANDLER(SunformerCudaAttentionForward, Forward);
SUNFORMER_CUDA_HANDLER(SunformerCudaAttentionBackward, Backward);

// Returns whether the driver is new enough for the toolkit that built this. It makes no context.
extern "C" __attribute__((visibility("default"))) bool SunformerCudaRuns() {
  int driver = 0;
  return cudaDriverGetVersion(&driver) == cudaSuccess && driver / 1000 >= CUDART_VERSION / 1000;
}
