// Compiled once per instruction set, with SUNFORMER_ISA naming its namespace.
#include "int8_linear.h"
#include "int8_thin.h"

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

Index LinearScratch(const Linear& p) {
  Arena sizes(nullptr);
  Int8Task(p, sizes);
  return sizes.used();
}

void RunLinear(const Linear& p, Index row, Index column, float* scratch) {
  Arena arena(scratch);
  Int8Task(p, arena).Run(row, column);
}

Index ThinScratch(const Linear& p) {
  Arena sizes(nullptr);
  Int8Thin(p, sizes);
  return sizes.used();
}

void ThinRows(const Linear& p, float* scratch) {
  Arena arena(scratch);
  Int8Thin(p, arena).QuantizeRows();
}

void ThinRibbon(const Linear& p, Index column, float* scratch) {
  Arena arena(scratch);
  Int8Thin(p, arena).Multiply(column);
}

}  // namespace

extern const Int8Kernels kInt8Kernels = {
    PackScratch, Pack,      LinearScratch, RunLinear, MultiplyAddLoop<Quads>,
    kQuadRibbon, kOffsetsB, ThinScratch,   ThinRows,  ThinRibbon};

}  // namespace sunformer::SUNFORMER_ISA
