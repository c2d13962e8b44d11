// An activation and its gate in one pass each way. XLA cuts the backward pass into two kernels with
// float32 between them, whenever a sum such as a bias's gradient follows it.
#include "handler.cuh"
#include "vectors.cuh"

namespace sunformer::cuda {
namespace {

constexpr int kThreads = 256, kInFlight = 4;

struct Point {
  float value, slope;
};

// x times a sigmoid of y, whose own slope by x is `dy`.
SUNFORMER_DEVICE Point Gated(float x, float y, float dy) {
  const float share = __fdividef(1, 1 + Exp2(-y * kLog2E));
  return {x * share, share + x * dy * share * (1 - share)};
}

template <Function kFunction>
SUNFORMER_DEVICE Point At(float x) {
  if constexpr (kFunction == Function::kGelu) {
    // The normal distribution's tail, by Abramowitz and Stegun's 26.2.17, to within 7.5e-8.
    const float density = Exp2(x * x * (-kLog2E / 2) - 1.3257480647f);
    const float t = __fdividef(1, 1 + 0.2316419f * fabsf(x));
    const float tail =
        density * t *
        (0.319381530f +
         t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const float share = x < 0 ? tail : 1 - tail;
    return {x * share, share + x * density};
  } else if constexpr (kFunction == Function::kGeluTanh) {
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
    return Gated(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  } else if constexpr (kFunction == Function::kSilu) {
    return Gated(x, x, 1);
  } else {
    return {x < 0 ? 0 : x, x > 0 ? 1.0f : 0.0f};
  }
}

// T is the type of x and the gate, and Out that of the other arrays.
template <Function kFunction, class T, class Out, bool kBackward, bool kGated>
__global__ void __launch_bounds__(kThreads) Activate(const Activation p, Index size) {
  const Index first = 4 * (Index(blockIdx.x) * kInFlight * kThreads + threadIdx.x);
  Four x[kInFlight], gate[kInFlight], d_out[kInFlight];
  SUNFORMER_UNROLL
  for (int n = 0; n < kInFlight; ++n) {
    const Index at = min(first + 4 * n * kThreads, size - 4);
    x[n] = Load(static_cast<const T*>(p.x) + at);
    gate[n] = kGated ? Load(static_cast<const T*>(p.gate) + at) : Four{1, 1, 1, 1};
    if (kBackward) d_out[n] = Load(static_cast<const Out*>(p.d_out) + at);
  }
  SUNFORMER_UNROLL
  for (int n = 0; n < kInFlight; ++n) {
    Four out, d_gate;
    SUNFORMER_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Point point = At<kFunction>(x[n][i]);
      out[i] = gate[n][i] * (kBackward ? d_out[n][i] * point.slope : point.value);
      if (kBackward) d_gate[i] = d_out[n][i] * point.value;
    }
    if (const Index at = first + 4 * n * kThreads; at < size) {
      Store(static_cast<Out*>(p.out) + at, out);
      if (kBackward && kGated) Store(static_cast<Out*>(p.d_gate) + at, d_gate);
    }
  }
}

template <Function kFunction, class T, class Out>
auto KernelFor(const Activation& p) {
  if (p.d_out)
    return p.gate ? Activate<kFunction, T, Out, true, true>
                  : Activate<kFunction, T, Out, true, false>;
  return p.gate ? Activate<kFunction, T, T, false, true> : Activate<kFunction, T, T, false, false>;
}

template <class T, class Out>
auto KernelFor(const Activation& p) {
  if (p.function == Function::kGelu) return KernelFor<Function::kGelu, T, Out>(p);
  if (p.function == Function::kGeluTanh) return KernelFor<Function::kGeluTanh, T, Out>(p);
  if (p.function == Function::kSilu) return KernelFor<Function::kSilu, T, Out>(p);
  return KernelFor<Function::kRelu, T, Out>(p);
}

void Run(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Index size = buffers.Peek("x").element_count();
  const Activation p = TakeActivation(buffers, attributes);
  Require(size % 4 == 0, "x's size", "must be a multiple of 4");
  Require(p.d_out || !p.wide || p.dtype == DType::kFloat32, "out", "must have x's dtype");
  WithType(p.dtype, [&](auto type) {
    using T = decltype(type);
    Launch(p.wide ? KernelFor<T, float>(p) : KernelFor<T, T>(p),
           CeilDiv(size, 4 * kInFlight * kThreads), kThreads, 0, stream, p, size);
  });
}

}  // namespace
}  // namespace sunformer::cuda

SUNFORMER_CUDA_HANDLER(SunformerCudaActivate, Run);
