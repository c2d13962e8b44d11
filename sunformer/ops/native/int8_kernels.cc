// Compiled once per instruction set, with SUNFORMER_ISA naming its namespace.
#include "int8_gemm.h"
#include "int8_gemv.h"

namespace sunformer::SUNFORMER_ISA {
namespace {

Index PackScratch(const Int8Pack& p) {
  Arena sizes(nullptr);
  Quantizer(p.b, sizes);
  return sizes.used();
}

void Pack(const Int8Pack& p, Index first, Index end, float* scratch) {
  Arena arena(scratch);
  Quantizer quantizer(p.b, arena);
  for (; first < end; first += kPanel) PackPanel(p, first, quantizer);
}

Index MatmulScratch(const Matmul& p) {
  Arena sizes(nullptr);
  Int8GemmTask(p, sizes);
  return sizes.used();
}

void RunMatmul(const Matmul& p, Index row, Index column, float* scratch) {
  Arena arena(scratch);
  Int8GemmTask(p, arena).Run(row, column);
}

Index GemvScratch(const Matmul& p) {
  Arena sizes(nullptr);
  Int8Gemv(p, sizes);
  return sizes.used();
}

void GemvQuantize(const Matmul& p, float* scratch) {
  Arena arena(scratch);
  Int8Gemv(p, arena).QuantizeRows();
}

void GemvPanel(const Matmul& p, Index column, float* scratch) {
  Arena arena(scratch);
  Int8Gemv(p, arena).Multiply(column);
}

}  // namespace

extern const Int8Kernels kInt8Kernels = {
    PackScratch, Pack,       MatmulScratch, RunMatmul,    MultiplyAddLoop<Int8Format>,
    kInt8Panel,  kUnsignedB, GemvScratch,   GemvQuantize, GemvPanel};

}  // namespace sunformer::SUNFORMER_ISA
