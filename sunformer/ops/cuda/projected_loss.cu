// Cross-entropy straight from features and a table, on Hopper. Logits never reach memory.
//
// A softmax needs a shift for each row before its first power can be rounded, and the row's peak is
// known only at its end. But bfloat16 has float32's range, so any shift that is not far off serves.
// The target's own logit does: the powers then add up to exp(loss). They are written as the product
// makes them, and the caller folds each row's factor into the small side of the next products.
#include "hopper_product.cuh"

namespace sunformer::cuda {
namespace {

using T = nv_bfloat16;
constexpr int kThreads = 128;
constexpr float kLargestTotal = 0x1p80f;  // a loss of 55; a row past it is done again, slowly

struct Loss {
  int rows, classes, width, depth;  // rows of powers are `width` apart
  const T *x, *table;
  const float *bias, *weights;  // bias may be null
  const std::int32_t* targets;
  float *losses, *factors;  // a row's powers times its factor are its d_logits
  T* powers;                // at the target, its power less the row's total
  float* parts;             // (rows, tiles): each tile's sum of powers, without the target's

  __host__ __device__ int Tiles() const {
    return (width + hopper::kColumns - 1) / hopper::kColumns;
  }
  SUNFORMER_DEVICE bool Knows(int target) const { return 0 <= target && target < classes; }

  // By a whole warp.
  SUNFORMER_DEVICE float Logit(Index row, Index column) const {
    float dot = 0;
    for (int k = threadIdx.x % 32 * 4; k < depth; k += 128) {
      const Four a = Load(x + row * depth + k), b = Load(table + column * depth + k);
      dot += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    }
    return OverLanes<Add>(dot) + (bias ? bias[column] : 0);
  }

  // The epilogue of the product. Until `Conclude`, `losses` holds the shifts.
  struct Tile {
    const Loss& p;
    int row[2], target[2];
    float shift[2], total[2] = {};

    SUNFORMER_DEVICE Tile(const Loss& p, int first) : p(p) {
      SUNFORMER_UNROLL
      for (int h = 0; h < 2; ++h) {
        row[h] = first + Row(2 * h) % kTile;
        target[h] = p.targets[min(row[h], p.rows - 1)];
        shift[h] = p.losses[min(row[h], p.rows - 1)] * kLog2E;
      }
    }

    [[maybe_unused]] SUNFORMER_DEVICE void Apply(Square& x, int first) {
      if (p.bias)
        EachEntry([&](int i) { x[i] += __ldg(p.bias + min(first + Column(i), p.width - 1)); });
      if (first + 64 > p.classes || target[0] / 64 == first / 64 || target[1] / 64 == first / 64) {
        EachEntry([&](int i) {
          const int column = first + Column(i);
          x[i] = column < p.classes && column != target[Half(i)] ? x[i] : -INFINITY;
        });
      }
      EachEntry([&](int i) { total[Half(i)] += x[i] = Exp2(x[i] * kLog2E - shift[Half(i)]); });
    }

    [[maybe_unused]] SUNFORMER_DEVICE void End(int first) {
      SUNFORMER_UNROLL
      for (int h = 0; h < 2; ++h) {
        const float sum = OverLanes<Add, 4>(total[h]);
        if (threadIdx.x % 4 == 0 && row[h] < p.rows) {
          p.parts[Index(row[h]) * p.Tiles() + first / hopper::kColumns] = sum;
        }
      }
    }
  };
};

// A warp takes a row. One whose target is not a class is shifted by its first logit.
__global__ void FindShifts(const Loss p) {
  const int row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (row >= p.rows) return;
  const float logit = p.Logit(row, p.Knows(p.targets[row]) ? p.targets[row] : 0);
  if (threadIdx.x % 32 == 0) p.losses[row] = logit;
}

// A block takes a row. The target's power is kept out of the sum, where it would swallow the small
// loss and gradient of a token that is well predicted.
__global__ void Conclude(const Loss p) {
  __shared__ float shared[3][1][32];
  const Index row = blockIdx.x;
  const int target = p.targets[row];
  const float own = p.losses[row];
  T* powers = p.powers + row * p.width;
  float shift[1] = {own}, others[1] = {};
  for (int tile = threadIdx.x; tile < p.Tiles(); tile += kThreads) {
    others[0] += p.parts[row * p.Tiles() + tile];
  }
  OverBlock<Add>(others, shared[0]);

  if (others[0] > kLargestTotal || own == -INFINITY) {
    others[0] = 0;
    if (p.weights[row] == 0) {
      for (int c = threadIdx.x; c < p.width; c += kThreads) powers[c] = 0.0f;
      shift[0] = own == -INFINITY ? 0 : own;
    } else {
      const int warp = threadIdx.x / 32;
      for (int c = warp; c < p.classes; c += kThreads / 32)
        shift[0] = fmaxf(shift[0], p.Logit(row, c));
      OverBlock<Larger>(shift, shared[1]);
      for (int c = warp; c < p.width; c += kThreads / 32) {
        const float power = c < p.classes && c != target ? expf(p.Logit(row, c) - shift[0]) : 0;
        if (threadIdx.x % 32 == 0) powers[c] = power, others[0] += power;
      }
    }
    OverBlock<Add>(others, shared[2]);
  }
  if (threadIdx.x) return;
  const float total = others[0] + expf(own - shift[0]), weight = p.weights[row];
  const float loss = shift[0] == own ? log1pf(others[0]) : logf(total) + (shift[0] - own);
  p.losses[row] = p.Knows(target) ? loss : NAN;
  p.factors[row] = weight == 0 ? 0 : weight / total;
  if (p.Knows(target)) powers[target] = -others[0];
}

void Run(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary& attributes) {
  Loss p = {};
  std::tie(p.rows, p.depth) = Shape(buffers, "x");
  p.x = buffers.Take<T>("x", ffi::BF16, {p.rows, p.depth});
  p.width = Shape(buffers, "table").first;
  p.table = buffers.Take<T>("table", ffi::BF16, {p.width, p.depth});
  p.classes = Attribute<Index>(attributes, "classes");
  Require(0 < p.classes && p.classes <= p.width, "table", "must have a row for each class");
  p.bias = buffers.TakeOptional<float>("bias", ffi::F32, {p.width});
  p.targets = buffers.Take<std::int32_t>("targets", ffi::S32, {p.rows});
  p.weights = buffers.Take<float>("weights", ffi::F32, {p.rows});
  p.losses = buffers.Take<float>("losses", ffi::F32, {p.rows});
  p.factors = buffers.Take<float>("factors", ffi::F32, {p.rows});
  p.powers = buffers.Take<T>("powers", ffi::BF16, {p.rows, p.width});
  p.parts = buffers.Take<float>("parts", ffi::F32, {p.rows, p.Tiles()});
  Launch(FindShifts, CeilDiv(p.rows, kThreads / 32), kThreads, 0, stream, p);
  hopper::Start(stream, p.x, p.table, p.powers, p.rows, p.width, p.depth, p);
  Launch(Conclude, p.rows, kThreads, 0, stream, p);
}

}  // namespace
}  // namespace sunformer::cuda

SUNFORMER_CUDA_HANDLER(SunformerCudaProjectedLoss, Run);
