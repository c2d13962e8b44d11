// Compiled once per instruction set, with SUNFORMER_ISA naming its namespace.
#include "attention_backward.h"
#include "attention_forward.h"

namespace sunformer::SUNFORMER_ISA {
namespace {

template <class Task>
Pass Describe(const Attention& a) {
  Arena sizes(nullptr);
  const Task measured(a, 0, sizes);
  return {Task::Tasks(a), sizes.used(),
          [](const Attention& a, Index task, bool more, float* scratch) {
            Arena arena(scratch);
            Task(a, task, arena).Run(more);
          }};
}

template <template <class> class Task>
Pass ForDType(const Attention& a) {
  if (a.dtype == DType::kBFloat16) return Describe<Task<BFloat16>>(a);
  if (a.dtype == DType::kFloat16) return Describe<Task<Float16>>(a);
  return Describe<Task<float>>(a);
}

double MultiplyAdd(DType dtype, Index iterations) {
  return dtype == DType::kBFloat16 ? MultiplyAddLoop<Format<BFloat16>>(iterations)
                                   : MultiplyAddLoop<Singles>(iterations);
}

}  // namespace

extern const Kernels kKernels = {ForDType<Forward>, ForDType<Backward>, MultiplyAdd};

}  // namespace sunformer::SUNFORMER_ISA
