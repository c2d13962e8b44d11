#include "dispatch.h"

#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace sunformer {

#define SUNFORMER_DECLARE(isa)           \
  namespace isa {                        \
  extern const Kernels kKernels;         \
  extern const Int8Kernels kInt8Kernels; \
  }
SUNFORMER_DECLARE(baseline)
SUNFORMER_DECLARE(arm_dot)
SUNFORMER_DECLARE(avx2)
SUNFORMER_DECLARE(avx2_vnni)
SUNFORMER_DECLARE(avx512)
SUNFORMER_DECLARE(avx512_vnni)
SUNFORMER_DECLARE(avx512_bf16)
SUNFORMER_DECLARE(amx)

namespace {

#if defined(SUNFORMER_HAS_avx2)
// Every processor with these two has F16C, which older compilers cannot ask about.
bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool HasAvx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
bool HasVnni() { return HasAvx512() && __builtin_cpu_supports("avx512vnni"); }
bool HasBFloat16() { return HasVnni() && __builtin_cpu_supports("avx512bf16"); }

// Clang's builtin does not know the next two. `cpuid` is slow in a virtual machine, so it runs
// once.
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};
#endif

#if defined(SUNFORMER_HAS_avx2_vnni)
bool HasAvxVnni() {
  static const bool has = HasAvx2() && Features(1).eax & 1 << 4;
  return has;
}
#endif

#if defined(SUNFORMER_HAS_amx)
// Linux lets a process use tiles only after it has asked.
bool HasAmx() {
  constexpr unsigned kTilesAndBothFormats = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool has = HasBFloat16() &&
                          (Features(0).edx & kTilesAndBothFormats) == kTilesAndBothFormats &&
                          syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return has;
}
#endif

const InstructionSet kInstructionSets[] = {
    {"baseline", baseline::kKernels, baseline::kInt8Kernels, [] { return true; }},
#if defined(SUNFORMER_HAS_arm_dot)
    {"arm_dot", baseline::kKernels, arm_dot::kInt8Kernels,
     [] { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }},
#endif
#if defined(SUNFORMER_HAS_avx2)
    {"avx2", avx2::kKernels, avx2::kInt8Kernels, HasAvx2},
    {"avx512", avx512::kKernels, avx512::kInt8Kernels, HasAvx512},
    {"avx512_vnni", avx512::kKernels, avx512_vnni::kInt8Kernels, HasVnni},
    {"avx512_bf16", avx512_bf16::kKernels, avx512_vnni::kInt8Kernels, HasBFloat16},
#endif
#if defined(SUNFORMER_HAS_avx2_vnni)
    {"avx2_vnni", avx2::kKernels, avx2_vnni::kInt8Kernels, HasAvxVnni},
#endif
#if defined(SUNFORMER_HAS_amx)
    {"amx", amx::kKernels, amx::kInt8Kernels, HasAmx},
#endif
};

}  // namespace

const InstructionSet* FindInstructionSet(std::string_view name) {
  for (const InstructionSet& each : kInstructionSets) {
    if (each.name == name && each.is_supported()) return &each;
  }
  return nullptr;
}

void Yield() { std::this_thread::yield(); }

// Called through ctypes.
#pragma GCC visibility push(default)
extern "C" bool SunformerSupports(const char* isa) { return FindInstructionSet(isa); }

extern "C" double SunformerMultiplyAdd(const char* isa, int bits, Index iterations) {
  const InstructionSet* found = FindInstructionSet(isa);
  if (!found) return 0;
  if (bits == 8) return found->int8.multiply_add(iterations);
  return found->floats.multiply_add(bits == 16 ? DType::kBFloat16 : DType::kFloat32, iterations);
}

// Returns the width of an int8 micro-panel, negated if its bytes have 128 added.
extern "C" int SunformerRibbon(const char* isa) {
  const InstructionSet* found = FindInstructionSet(isa);
  return found ? found->int8.panel_width * (found->int8.offset ? -1 : 1) : 0;
}
#pragma GCC visibility pop

}  // namespace sunformer
