// Rounds a matrix to float8, and writes it as it lies and transposed, since the tensor cores take
// 8-bit operands only with the summed axis last. A thread turns an 8 x 8 square in its registers.
// A warp takes 8 by 4 squares, so that every access fills whole sectors.
#include <cuda_fp8.h>

#include "handler.cuh"
#include "vectors.cuh"

namespace sunformer::cuda {
namespace {

constexpr int kSide = 128, kThreads = 256;

template <class T, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads) Quantize(const T* x, const float* scale, Index rows,
                                                     Index columns, char* straight, char* turned) {
  const int across = (columns + kSide - 1) / kSide, warp = threadIdx.x / 32,
            lane = threadIdx.x % 32;
  const Index row = Index(blockIdx.x / across) * kSide + warp / 4 * 64 + lane / 4 * 8;
  const Index column = Index(blockIdx.x % across) * kSide + warp % 4 * 32 + lane % 4 * 8;
  if (row >= rows || column >= columns) return;
  const float factor = 1 / *scale;
  const auto round = [&](Four x) {
    const auto pair = [&](int i) -> std::uint32_t {
      return __nv_cvt_float2_to_fp8x2({x[i] * factor, x[i + 1] * factor}, __NV_SATFINITE, kFormat);
    };
    return pair(0) | pair(2) << 16;
  };

  std::uint32_t words[8][2];
  SUNFORMER_UNROLL
  for (int r = 0; r < 8; ++r) {
    const T* from = x + (row + r) * columns + column;
    words[r][0] = round(Load(from)), words[r][1] = round(Load(from + 4));
  }
  SUNFORMER_UNROLL
  for (int i = 0; i < 8; ++i) {
    const auto down = [&](int r) {  // byte i of four rows
      const int both = i % 4 | (4 + i % 4) << 4;
      return __byte_perm(__byte_perm(words[r][i / 4], words[r + 1][i / 4], both),
                         __byte_perm(words[r + 2][i / 4], words[r + 3][i / 4], both), 0x5410);
    };
    *reinterpret_cast<uint2*>(straight + (row + i) * columns + column) = {words[i][0], words[i][1]};
    *reinterpret_cast<uint2*>(turned + (column + i) * rows + row) = {down(0), down(4)};
  }
}

void Run(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary&) {
  const std::pair<Index, Index> shape = Shape(buffers, "x");
  const Index rows = shape.first, columns = shape.second;
  Require(rows % 8 == 0 && columns % 8 == 0, "x's sides", "must be multiples of 8");
  const ffi::DataType dtype = buffers.Peek("x").element_type();
  const void* x = buffers.Take("x", dtype, {rows, columns});
  const float* scale = buffers.TakeFloats("scale", 1);
  const ffi::DataType format = buffers.Peek("straight").element_type();
  Require(format == ffi::F8E4M3FN || format == ffi::F8E5M2, "straight", "must be float8");
  char* straight = buffers.Take<char>("straight", format, {rows, columns});
  char* turned = buffers.Take<char>("turned", format, {columns, rows});
  WithType(FloatType("x", dtype), [&](auto type) {
    using T = decltype(type);
    Launch(format == ffi::F8E5M2 ? Quantize<T, __NV_E5M2> : Quantize<T, __NV_E4M3>,
           CeilDiv(rows, kSide) * CeilDiv(columns, kSide), kThreads, 0, stream,
           static_cast<const T*>(x), scale, rows, columns, straight, turned);
  });
}

}  // namespace
}  // namespace sunformer::cuda

SUNFORMER_CUDA_HANDLER(SunformerCudaQuantize, Run);
