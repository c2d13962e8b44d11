#include "dispatch.h"

#include <thread>

namespace sunformer {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}

const Kernels* FindKernels(std::string_view isa) {
#if defined(SUNFORMER_HAS_avx2)
  // Every processor with these two has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == "avx2" && has_avx2) return &avx2::kKernels;
#endif
#if defined(SUNFORMER_HAS_avx512)
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == "avx512" && has_avx512) return &avx512::kKernels;
#endif
#if defined(SUNFORMER_HAS_avx512_bf16)
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  if (isa == "avx512_bf16" && has_bf16) return &avx512_bf16::kKernels;
#endif
  return isa == "baseline" ? &baseline::kKernels : nullptr;
}

void Yield() { std::this_thread::yield(); }

// Called through ctypes.
#pragma GCC visibility push(default)
extern "C" bool SunformerSupports(const char* isa) { return FindKernels(isa); }

extern "C" double SunformerMultiplyAdd(const char* isa, bool bfloat16, Index iterations) {
  const Kernels* kernels = FindKernels(isa);
  const DType dtype = bfloat16 ? DType::kBFloat16 : DType::kFloat32;
  return kernels ? kernels->multiply_add(dtype, iterations) : 0;
}
#pragma GCC visibility pop

}  // namespace sunformer
