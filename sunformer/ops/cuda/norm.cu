// LayerNorm and RMSNorm, fused with the residual sum, in one pass over memory each way. A block
// takes a row, and holds it in registers: two runs of four values a thread, a block's width apart,
// so that loads coalesce.
#include "handler.cuh"
#include "vectors.cuh"

namespace sunformer::cuda {
namespace {

constexpr int kRuns = 2, kMostWidth = 1024 * 4 * kRuns;

struct Rows {
  Index count;
  int width;
  bool centred;
  float epsilon;
  const float *x, *gain;

  int Threads() const { return CeilDiv(width, 32 * 4 * kRuns) * 32; }

  // Calls visit(run, column) for this thread's runs.
  template <class Visit>
  SUNFORMER_DEVICE void EachRun(Visit visit) const {
    SUNFORMER_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (const int column = 4 * (threadIdx.x + run * blockDim.x); column < width)
        visit(run, column);
    }
  }

  template <class Visit>
  SUNFORMER_DEVICE void EachValue(Visit visit) const {
    EachRun([&](int run, int) {
      SUNFORMER_UNROLL
      for (int i = 0; i < 4; ++i) visit(run, i);
    });
  }

  // Takes the mean off. Its barrier also parts one row's use of shared memory from the next's.
  SUNFORMER_DEVICE void Centre(Four (&row)[kRuns]) const {
    __shared__ float shared[1][32];
    float total[1] = {};
    EachValue([&](int run, int i) { total[0] += row[run][i]; });
    OverBlock<Add>(total, shared);
    if (centred) EachValue([&](int run, int i) { row[run][i] -= total[0] / width; });
  }
};

template <class Y, class Out>
__global__ void __launch_bounds__(1024)
    Normalize(Rows p, const float* bias, const Y* y, Out* out, float* sum) {
  __shared__ float shared[1][32];
  const Index row = Index(blockIdx.x) * p.width;
  Four x[kRuns], pending[kRuns] = {};
  p.EachRun([&](int run, int column) { x[run] = Load(p.x + row + column); });
  if (y) {
    p.EachRun([&](int run, int column) { pending[run] = Load(y + row + column); });
    p.EachValue([&](int run, int i) { x[run][i] += pending[run][i]; });
    p.EachRun([&](int run, int column) { Store(sum + row + column, x[run]); });
  }
  p.Centre(x);
  float squares[1] = {};
  p.EachValue([&](int run, int i) { squares[0] += x[run][i] * x[run][i]; });
  OverBlock<Add>(squares, shared);
  const float inverse_spread = rsqrtf(squares[0] / p.width + p.epsilon);
  p.EachRun([&](int run, int column) {
    const Four gain = Load(p.gain + column);
    Four result = bias ? Load(bias + column) : Four{};
    SUNFORMER_UNROLL
    for (int i = 0; i < 4; ++i) result[i] += x[run][i] * inverse_spread * gain[i];
    Store(out + row + column, result);
  });
}

// With z standardised and h = d_out * gain: dx = (h - mean(h) - z mean(h z)) / spread + d_sum.
// A block takes many rows, and leaves its share of the gain's and the bias's gradients in `parts`.
template <class Y, class Out>
__global__ void __launch_bounds__(1024)
    NormalizeBackward(Rows p, const Out* d_out, const float* d_sum, float* dx, Y* dy,
                      float* parts) {
  __shared__ float shared[3][32];
  Four gain[kRuns], d_gain[kRuns] = {}, d_bias[kRuns] = {};
  p.EachRun([&](int run, int column) { gain[run] = Load(p.gain + column); });
  for (Index row = Index(blockIdx.x) * p.width; row < p.count * p.width;
       row += Index(gridDim.x) * p.width) {
    Four x[kRuns], g[kRuns], result[kRuns] = {};
    p.EachRun([&](int run, int column) { x[run] = Load(p.x + row + column); });
    if (d_sum) p.EachRun([&](int run, int column) { result[run] = Load(d_sum + row + column); });
    p.EachRun([&](int run, int column) { g[run] = Load(d_out + row + column); });
    p.Centre(x);
    float sums[3] = {};
    p.EachValue([&](int run, int i) {
      const float h = g[run][i] * gain[run][i];
      sums[0] += x[run][i] * x[run][i], sums[1] += h, sums[2] += h * x[run][i];
    });
    OverBlock<Add>(sums, shared);
    const float inverse_spread = rsqrtf(sums[0] / p.width + p.epsilon);
    const float mean = p.centred ? sums[1] / p.width : 0,
                slope = sums[2] * inverse_spread / p.width;
    p.EachValue([&](int run, int i) {
      const float z = x[run][i] * inverse_spread;
      result[run][i] += (g[run][i] * gain[run][i] - mean - z * slope) * inverse_spread;
      d_gain[run][i] += g[run][i] * z;
      d_bias[run][i] += g[run][i];
    });
    p.EachRun([&](int run, int column) {
      Store(dx + row + column, result[run]);
      if (dy) Store(dy + row + column, result[run]);
    });
  }
  parts += Index(blockIdx.x) * 2 * p.width;
  p.EachRun([&](int run, int column) {
    Store(parts + column, d_gain[run]);
    Store(parts + p.width + column, d_bias[run]);
  });
}

// A block adds up eight columns, each of its threads taking every 256th row.
__global__ void SumParts(const float* parts, int count, int width, float* totals) {
  __shared__ float shared[8][32];
  float sums[8] = {};
  for (int row = threadIdx.x; row < count; row += blockDim.x) {
    const float* from = parts + Index(row) * width + 8 * blockIdx.x;
    const Four low = Load(from), high = Load(from + 4);
    SUNFORMER_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += low[i], sums[4 + i] += high[i];
  }
  OverBlock<Add>(sums, shared);
  SUNFORMER_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (threadIdx.x == i) totals[8 * blockIdx.x + i] = sums[i];
  }
}

Rows TakeRows(Buffers& buffers, const ffi::Dictionary& attributes) {
  const auto [count, width] = Shape(buffers, "x");
  Require(width % 4 == 0 && width <= kMostWidth, "x's width",
          "must be a multiple of 4, up to 8192");
  return {count,
          int(width),
          Attribute<bool>(attributes, "centred"),
          Attribute<float>(attributes, "epsilon"),
          buffers.Take<float>("x", ffi::F32, {count, width}),
          buffers.Take<float>("gain", ffi::F32, {width})};
}

// An array shaped like x, of any float type. Its data is null if it is absent.
struct Floats {
  DType dtype;
  void* data;

  Floats(Buffers& buffers, const char* name, const Rows& p)
      : dtype(FloatType(name, buffers.Peek(name).element_type())),
        data(buffers.TakeOptional(name, buffers.Peek(name).element_type(), {p.count, p.width})) {}
};

template <class Run>
void WithTypes(const Floats& a, const Floats& b, Run run) {
  WithType(a.dtype, [&](auto first) {
    WithType(b.dtype, [&](auto second) {
      run(static_cast<decltype(first)*>(a.data), static_cast<decltype(second)*>(b.data));
    });
  });
}

void Forward(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Rows p = TakeRows(buffers, attributes);
  const float* bias = buffers.TakeOptional<float>("bias", ffi::F32, {p.width});
  const Floats y(buffers, "y", p), out(buffers, "out", p);
  float* sum = buffers.TakeOptional<float>("sum", ffi::F32, {p.count, p.width});
  Require(out.data && !y.data == !sum, "out", "is required, and y and sum come together");
  WithTypes(y, out, [&](auto* y, auto* out) {
    using Y = std::remove_pointer_t<decltype(y)>;
    using Out = std::remove_pointer_t<decltype(out)>;
    Launch(Normalize<Y, Out>, p.count, p.Threads(), 0, stream, p, bias, y, out, sum);
  });
}

void Backward(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Rows p = TakeRows(buffers, attributes);
  const Floats d_out(buffers, "d_out", p);
  Require(d_out.data, "d_out", "is required");
  const float* d_sum = buffers.TakeOptional<float>("d_sum", ffi::F32, {p.count, p.width});
  float* dx = buffers.Take<float>("dx", ffi::F32, {p.count, p.width});
  float* totals = buffers.Take<float>("d_affine", ffi::F32, {2, p.width});
  const Floats dy(buffers, "dy", p);
  const Index room = Shape(buffers, "parts").first;
  float* parts = buffers.Take<float>("parts", ffi::F32, {room, 2 * p.width});
  WithTypes(dy, d_out, [&](auto* dy, auto* d_out) {
    using Y = std::remove_pointer_t<decltype(dy)>;
    using Out = std::remove_pointer_t<decltype(d_out)>;
    // No more blocks than run at once, so that all end together.
    int each;
    Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, NormalizeBackward<Y, Out>,
                                                        p.Threads(), 0));
    const int blocks = std::min<Index>(room, Multiprocessors() * each);
    Launch(NormalizeBackward<Y, Out>, blocks, p.Threads(), 0, stream, p, d_out, d_sum, dx, dy,
           parts);
    Launch(SumParts, 2 * p.width / 8, 256, 0, stream, parts, blocks, 2 * p.width, totals);
  });
}

}  // namespace
}  // namespace sunformer::cuda

SUNFORMER_CUDA_HANDLER(SunformerCudaNormForward, Forward);
SUNFORMER_CUDA_HANDLER(SunformerCudaNormBackward, Backward);
