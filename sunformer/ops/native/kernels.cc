// Compiled once per instruction set, with SUNFORMER_ISA naming its namespace.
#include "activation.h"
#include "adamw.h"
#include "attention_backward.h"
#include "attention_forward.h"
#include "attention_paged.h"
#include "attention_single.h"
#include "cross_entropy.h"
#include "largest.h"
#include "linear.h"
#include "norm.h"
#include "thin.h"

namespace sunformer::SUNFORMER_ISA {
namespace {

template <class Task>
Pass Describe(const Attention& a) {
  Arena sizes(nullptr);
  const Task measured(a, 0, sizes);
  return {Task::Tasks(a), sizes.used(),
          [](const Attention& a, Index task, bool more, float* scratch) {
            [[maybe_unused]] const TileUnit unit;
            Arena arena(scratch);
            Task(a, task, arena).Run(more);
          }};
}

template <template <class> class Task>
Pass ForDType(const Attention& a) {
  return WithType(a.dtype, [&]<class T>(T) { return Describe<Task<T>>(a); });
}

template <class Use>
void WithLinearTask(const Linear& p, Arena& arena, Use use) {
  WithType(p.dtype,
           [&]<class T>(T) { p.thin ? use(ThinTask<T>(p, arena)) : use(LinearTask<T>(p, arena)); });
}

Index LinearScratch(const Linear& p) {
  Arena sizes(nullptr);
  WithLinearTask(p, sizes, [](auto&&) {});
  return sizes.used();
}

void RunLinear(const Linear& p, Index row, Index column, float* scratch) {
  [[maybe_unused]] const TileUnit unit;
  Arena arena(scratch);
  WithLinearTask(p, arena, [&](auto&& task) { task.Run(row, column); });
}

double MultiplyAdd(DType dtype, Index iterations) {
  return dtype == DType::kBFloat16 ? MultiplyAddLoop<Format<BFloat16>>(iterations)
                                   : MultiplyAddLoop<Singles>(iterations);
}

}  // namespace

extern const Kernels kKernels = {ForDType<Forward>, ForDType<Backward>, ForDType<SingleQuery>,
                                 LinearScratch,     RunLinear,          Normalize,
                                 NormalizeBackward, Activate,           SoftmaxLoss,
                                 AdamStep,          LargestBits,        Best,
                                 MultiplyAdd,       kPagedKernels};

}  // namespace sunformer::SUNFORMER_ISA
