// out (M, N) = finish(a (M, K) b (N, K)^T) in bfloat16, on Hopper alone. It exists for what
// `finish` saves: cuBLAS is as fast at the product itself.
//
// A block stays on its multiprocessor and takes tiles of 128 x 256. One thread feeds a ring of
// stages through the copy engine, and two warpgroups each multiply 64 of the rows. Blocks run in
// pairs on the same columns, and each fetches half of b for both.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <tuple>

#include "handler.cuh"
#include "tiles.cuh"

namespace sunformer::cuda::hopper {

inline constexpr int kRows = 128, kColumns = 256, kDepth = 64, kStages = 4, kThreads = 3 * 128;
inline constexpr int kStageBytes = (kRows + kColumns) * kDepth * 2;
// The stages, two panels of results for each warpgroup, and two barriers for each stage.
inline constexpr int kBytes = kStages * kStageBytes + 4 * kPanelBytes + 2 * kStages * 8;
inline constexpr int kBandPairs = 32;  // so many pairs' rows of a stay in the second-level cache

struct Product {
  CUtensorMap a, b, out;
  int pairs_down, tiles_across, steps;
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

SUNFORMER_DEVICE void Await(Shared barrier, int parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

SUNFORMER_DEVICE void ArriveAt(Shared barrier, int block) {
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(barrier),
      "r"(block)
      : "memory");
}

SUNFORMER_DEVICE void MeetPair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Where the ring stands. A barrier's parity flips with each lap.
struct Ring {
  Shared stages, barriers;
  int stage = 0, parity = 0;

  SUNFORMER_DEVICE Shared A() const { return stages + stage * kStageBytes; }
  SUNFORMER_DEVICE Shared B() const { return A() + kRows * kDepth * 2; }
  SUNFORMER_DEVICE Shared Full() const { return barriers + 16 * stage; }
  SUNFORMER_DEVICE Shared Empty() const { return Full() + 8; }
  SUNFORMER_DEVICE void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Calls visit(first row, first column) for each of this block's tiles.
template <class Visit>
SUNFORMER_DEVICE void EachTile(const Product& p, Visit visit) {
  for (int tile = blockIdx.x / 2; tile < p.pairs_down * p.tiles_across; tile += gridDim.x / 2) {
    const int first = tile / (kBandPairs * p.tiles_across) * kBandPairs;
    const int height = min(kBandPairs, p.pairs_down - first), at = tile - first * p.tiles_across;
    visit((2 * (first + at % height) + blockIdx.x % 2) * kRows, at / height * kColumns);
  }
}

SUNFORMER_DEVICE void Feed(const Product& p, Ring ring) {
  const int half = blockIdx.x % 2 * kColumns / 2;
  EachTile(p, [&](int row, int column) {
    for (int step = 0; step < p.steps; ++step, ring.Advance()) {
      Await(ring.Empty(), ring.parity ^ 1);
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%3], [%4, {%2, %5}], [%0];"
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%6], [%7, {%2, %8}], [%0], %9;" ::"r"(ring.Full()),
          "n"(kStageBytes), "r"(step * kDepth), "r"(ring.A()), "l"(&p.a), "r"(row),
          "r"(ring.B() + half * kDepth * 2), "l"(&p.b), "r"(column + half), "h"(short{3})
          : "memory");
    }
  });
}

#define SUNFORMER_32(x) SUNFORMER_16(x, 0), SUNFORMER_16(x, 16)
#define SUNFORMER_TEN(t)                                                                           \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t \
  "9, "

SUNFORMER_DEVICE void WideStep(Square (&x)[4], std::uint64_t a, std::uint64_t b, int adds) {
  // clang-format off
  asm volatile(
      "{.reg .pred add; setp.ne.b32 add, %130, 0;"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      SUNFORMER_TEN() SUNFORMER_TEN(1) SUNFORMER_TEN(2) SUNFORMER_TEN(3) SUNFORMER_TEN(4)
      SUNFORMER_TEN(5) SUNFORMER_TEN(6) SUNFORMER_TEN(7) SUNFORMER_TEN(8) SUNFORMER_TEN(9)
      SUNFORMER_TEN(10) SUNFORMER_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127},"
      "%128, %129, add, 1, 1, 0, 0;}"
      : SUNFORMER_32(x[0]), SUNFORMER_32(x[1]), SUNFORMER_32(x[2]), SUNFORMER_32(x[3])
      : "l"(a), "l"(b), "r"(adds));
  // clang-format on
}

// A stage is given back to both blocks' feeders once the step after it has been started.
SUNFORMER_DEVICE void Accumulate(const Product& p, Ring& ring, int group, Square (&x)[4]) {
  const int thread = threadIdx.x % 128;
  Shared used = 0;
  Pin(x);
  for (int step = 0; step < p.steps; ++step, ring.Advance()) {
    const std::uint64_t a = Describe(ring.A() + group * kPanelBytes), b = Describe(ring.B());
    Await(ring.Full(), ring.parity);
    OpenProducts();
    SUNFORMER_UNROLL
    for (int k = 0; k < kDepth / 16; ++k) WideStep(x, a + 2 * k, b + 2 * k, step | k);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step && thread < 2) ArriveAt(used, thread);
    used = ring.Empty();
  }
  Finish(x);
  if (thread < 2) ArriveAt(used, thread);
}

// Hands a panel to the copy engine. When this returns, the panel before it has been read.
SUNFORMER_DEVICE void Send(const Product& p, Shared panel, int group, const Square& x, int row,
                           int column) {
  Operand words;
  Round<nv_bfloat16>(words, x);
  const int lane = threadIdx.x % 32, own_row = threadIdx.x % 128 / 32 * 16 + lane % 16;
  SUNFORMER_UNROLL
  for (int k = 0; k < 4; ++k) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     Chunk(panel, own_row, 2 * k + lane / 16)),
                 "r"(words[4 * k]), "r"(words[4 * k + 1]), "r"(words[4 * k + 2]),
                 "r"(words[4 * k + 3])
                 : "memory");
  }
  PublishFetches();
  const bool leads = threadIdx.x % 128 == 0;
  if (leads) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
  if (leads) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
        "cp.async.bulk.commit_group;" ::"l"(&p.out),
        "r"(panel), "r"(column), "r"(row)
        : "memory");
  }
}

#endif

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define SUNFORMER_IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define SUNFORMER_IN_PAIRS
#endif

// For each tile, `Epilogue::Tile(epilogue, row)` is made before the product, so that its loads
// are hidden. Its `Apply(x, column)` changes each panel, and its `End(column)` follows the last.
template <class Epilogue>
__global__ void SUNFORMER_IN_PAIRS __launch_bounds__(kThreads, 1)
    Multiply(const __grid_constant__ Product p, const Epilogue epilogue) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ __align__(1024) char memory[];
  const Shared stages = __cvta_generic_to_shared(memory), panels = stages + kStages * kStageBytes;
  Ring ring = {stages, panels + 4 * kPanelBytes};
  if (threadIdx.x < kStages) {  // a stage is filled by one feeder, and emptied by four warpgroups
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%0 + 8], 4;"
        "fence.mbarrier_init.release.cluster;" ::"r"(ring.barriers + 16 * threadIdx.x)
        : "memory");
  }
  MeetPair();
  if (const int group = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0); group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 256) Feed(p, ring);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    EachTile(p, [&](int row, int column) {
      row += group * kTile;
      typename Epilogue::Tile tile(epilogue, row);
      Square x[4];
      Accumulate(p, ring, group, x);
      SUNFORMER_UNROLL
      for (int n = 0; n < 4; ++n) {
        tile.Apply(x[n], column + 64 * n);
        Send(p, panels + (2 * group + n % 2) * kPanelBytes, group, x[n], row, column + 64 * n);
      }
      tile.End(column);
    });
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }
  MeetPair();  // the other block may still signal this one's barriers
#else
  __trap();
#endif
}

// For copies of `box_rows` by 64 columns, which are 0 past the edges and are not written there.
inline CUtensorMap Map(const void* matrix, Index rows, Index columns, std::uint32_t box_rows) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)}, stride = 2 * columns;
  const cuuint32_t box[] = {64, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  Require(encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void*>(matrix),
                           sizes, &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "a matrix", "must have rows of a multiple of 16 bytes");
  return map;
}

template <class Epilogue>
void Start(cudaStream_t stream, const void* a, const void* b, void* out, Index M, Index N, Index K,
           Epilogue epilogue) {
  const Product p = {Map(a, M, K, kRows),       Map(b, N, K, kColumns / 2),
                     Map(out, M, N, kTile),     int(CeilDiv(M, 2 * kRows)),
                     int(CeilDiv(N, kColumns)), int(CeilDiv(K, kDepth))};
  const Index pairs = std::min<Index>(Multiprocessors() / 2, Index(p.pairs_down) * p.tiles_across);
  Launch(Multiply<Epilogue>, 2 * pairs, kThreads, kBytes, stream, p, epilogue);
}

}  // namespace sunformer::cuda::hopper
