// Fused softmax cross-entropy: the loss of a row of logits and its gradient, with one read of
// memory. A block takes a row. It keeps what fits in shared memory, and finds the rest again in the
// second-level cache.
#include "handler.cuh"
#include "vectors.cuh"

namespace sunformer::cuda {
namespace {

constexpr int kThreads = 512, kInFlight = 4;
constexpr int kMostHeld = 96 * 1024 / sizeof(float);  // two blocks fit on a large multiprocessor

// Rows are `width` apart, and the columns from `classes` on are padding.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) SoftmaxLoss(CrossEntropy p, int width, int held) {
  extern __shared__ Four kept[];
  __shared__ float peaks[1][32], totals[1][32];
  const Index row = blockIdx.x;
  const float* logits = p.logits + row * width;
  const int classes = p.classes;
  const auto load = [&](int column) {
    Four x = Load(logits + min(column, width - 4));
    SUNFORMER_UNROLL
    for (int i = 0; i < 4; ++i) x[i] = column + i < classes ? x[i] : -INFINITY;
    return x;
  };

  float own_peak = -3e38f, total[1] = {};
  for (int first = 4 * threadIdx.x; first < width; first += 4 * kThreads * kInFlight) {
    Four x[kInFlight];
    float highest = own_peak;
    SUNFORMER_UNROLL
    for (int n = 0; n < kInFlight; ++n) x[n] = load(first + 4 * kThreads * n);
    SUNFORMER_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (const int column = first + 4 * kThreads * n; column < held) kept[column / 4] = x[n];
      highest = fmaxf(fmaxf(fmaxf(highest, x[n][0]), fmaxf(x[n][1], x[n][2])), x[n][3]);
    }
    total[0] *= Exp2((own_peak - highest) * kLog2E);
    own_peak = highest;
    SUNFORMER_UNROLL
    for (int i = 0; i < 4 * kInFlight; ++i) total[0] += Exp2((x[i / 4][i % 4] - highest) * kLog2E);
  }
  float peak[1] = {own_peak};
  OverBlock<Larger>(peak, peaks);
  total[0] *= Exp2((own_peak - peak[0]) * kLog2E);
  OverBlock<Add>(total, totals);

  const int target = p.targets[row];
  if (threadIdx.x == 0) {
    const bool known = 0 <= target && target < classes;
    p.losses[row] = known ? logf(total[0]) - (logits[target] - peak[0]) : NAN;
  }
  if (!p.d_logits) return;
  const float weight = p.weights[row], factor = weight / total[0];
  const auto write = [&](int column, Four x) {
    SUNFORMER_UNROLL
    for (int i = 0; i < 4; ++i) {
      x[i] = Exp2((x[i] - peak[0]) * kLog2E) * factor - (column + i == target ? weight : 0);
    }
    Store(static_cast<T*>(p.d_logits) + row * width + column, x);
  };
  // The cache's part goes first, before other rows push it out.
  _Pragma("unroll 4") for (int column = held + 4 * threadIdx.x; column < width;
                           column += 4 * kThreads) {
    write(column, load(column));
  }
  for (int column = 4 * threadIdx.x; column < held; column += 4 * kThreads) {
    write(column, kept[column / 4]);
  }
}

void Run(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary& attributes) {
  const std::pair<Index, Index> shape = Shape(buffers, "logits");
  const Index rows = shape.first, width = shape.second;
  CrossEntropy p = {};
  p.classes = Attribute<Index>(attributes, "classes");
  Require(width % 4 == 0 && width < 1 << 30 && 0 < p.classes && p.classes <= width, "logits",
          "must have the classes, padded to a multiple of 4");
  p.logits = buffers.Take<float>("logits", ffi::F32, {rows, width});
  p.targets = buffers.Take<std::int32_t>("targets", ffi::S32, {rows});
  p.weights = buffers.Take<float>("weights", ffi::F32, {rows});
  p.losses = buffers.Take<float>("losses", ffi::F32, {rows});
  const ffi::DataType dtype = buffers.Peek("d_logits").element_type();
  p.d_logits = buffers.TakeOptional("d_logits", dtype, {rows, width});
  const int held = p.d_logits ? std::min<Index>(width, kMostHeld) : 0;
  WithType(FloatType("d_logits", dtype), [&](auto type) {
    Launch(SoftmaxLoss<decltype(type)>, rows, kThreads, held * sizeof(float), stream, p, int(width),
           held);
  });
}

}  // namespace
}  // namespace sunformer::cuda

SUNFORMER_CUDA_HANDLER(SunformerCudaSoftmaxLoss, Run);
