// Compiled once per instruction set, with SUNFORMER_ISA naming its namespace.
#include "activation.h"
#include "adamw.h"
#include "amax.h"
#include "attention_backward.h"
#include "attention_forward.h"
#include "attention_paged.h"
#include "attention_single.h"
#include "cross_entropy.h"
#include "gemm.h"
#include "gemv.h"
#include "newton_schulz.h"
#include "norm.h"

namespace sunformer::SUNFORMER_ISA {
namespace {

template <class Task>
Pass Describe(const Attention& a) {
  Arena sizes(nullptr);
  const Task measured(a, 0, sizes);
  return {Task::Tasks(a), sizes.used(),
          [](const Attention& a, Index task, bool more, float* scratch) {
            [[maybe_unused]] const AmxScope unit;
            Arena arena(scratch);
            Task(a, task, arena).Run(more);
          }};
}

template <template <class> class Task>
Pass ForDType(const Attention& a) {
  return WithType(a.dtype, [&]<class T>(T) { return Describe<Task<T>>(a); });
}

template <class Use>
void WithMatmulTask(const Matmul& p, Arena& arena, Use use) {
  WithType(p.dtype,
           [&]<class T>(T) { p.gemv ? use(GemvTask<T>(p, arena)) : use(GemmTask<T>(p, arena)); });
}

Index MatmulScratch(const Matmul& p) {
  Arena sizes(nullptr);
  WithMatmulTask(p, sizes, [](auto&&) {});
  return sizes.used();
}

void RunMatmul(const Matmul& p, Index row, Index column, float* scratch) {
  [[maybe_unused]] const AmxScope unit;
  Arena arena(scratch);
  WithMatmulTask(p, arena, [&](auto&& task) { task.Run(row, column); });
}

Index NewtonSchulzScratch(const NewtonSchulz& p) {
  Arena sizes(nullptr);
  NewtonSchulzTask(p, sizes);
  return sizes.used();
}

void RunNewtonSchulz(const NewtonSchulz& p, float* scratch) {
  Arena arena(scratch);
  NewtonSchulzTask(p, arena).Run();
}

double MultiplyAdd(DType dtype, Index iterations) {
  return dtype == DType::kBFloat16 ? MultiplyAddLoop<Format<BFloat16>>(iterations)
                                   : MultiplyAddLoop<Float32Format>(iterations);
}

}  // namespace

extern const Kernels kKernels = {ForDType<Forward>,
                                 ForDType<Backward>,
                                 ForDType<SingleQuery>,
                                 MatmulScratch,
                                 RunMatmul,
                                 Normalize,
                                 NormalizeBackward,
                                 Activate,
                                 SoftmaxLoss,
                                 AdamStep,
                                 NewtonSchulzScratch,
                                 RunNewtonSchulz,
                                 AmaxBits,
                                 Argmax,
                                 MultiplyAdd,
                                 kPagedKernels};

}  // namespace sunformer::SUNFORMER_ISA
