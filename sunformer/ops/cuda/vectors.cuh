// Vectorised loads and stores of four values, which are float32 in registers and any float type in
// memory, and warp and block reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "../native/kernels.h"

#define SUNFORMER_DEVICE __device__ __forceinline__
#define SUNFORMER_UNROLL _Pragma("unroll")

namespace sunformer::cuda {

inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr unsigned kWholeWarp = 0xffffffff;

SUNFORMER_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two values of a 16-bit type in one word, the first in its low half.
template <class T>
SUNFORMER_DEVICE std::uint32_t Pack(float first, float second) {
  std::uint32_t word;
  if constexpr (std::is_same_v<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  }
  return word;
}

template <class T>
SUNFORMER_DEVICE float2 Unpack(std::uint32_t word) {
  if constexpr (std::is_same_v<T, half>) {
    return {__half2float(__ushort_as_half(word)), __half2float(__ushort_as_half(word >> 16))};
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
}

struct alignas(16) Four {
  float at[4];

  SUNFORMER_DEVICE float& operator[](int i) { return at[i]; }
  SUNFORMER_DEVICE float operator[](int i) const { return at[i]; }
};

// The address must be a multiple of the four values' size.
template <class T>
SUNFORMER_DEVICE Four Load(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    const float4 x = __ldg(reinterpret_cast<const float4*>(from));
    return {x.x, x.y, x.z, x.w};
  } else {
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(from));
    const float2 low = Unpack<T>(words.x), high = Unpack<T>(words.y);
    return {low.x, low.y, high.x, high.y};
  }
}

template <class T>
SUNFORMER_DEVICE void Store(T* to, Four x) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float4*>(to) = {x[0], x[1], x[2], x[3]};
  } else {
    *reinterpret_cast<uint2*>(to) = {Pack<T>(x[0], x[1]), Pack<T>(x[2], x[3])};
  }
}

struct Add {
  static constexpr float kNothing = 0;
  SUNFORMER_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  static constexpr float kNothing = -INFINITY;
  SUNFORMER_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces over each run of kLanes neighbouring threads. All of them get the result.
template <class Combine, int kLanes = 32>
SUNFORMER_DEVICE float OverLanes(float x) {
  SUNFORMER_UNROLL
  for (int apart = 1; apart < kLanes; apart *= 2) {
    x = Combine{}(x, __shfl_xor_sync(kWholeWarp, x, apart));
  }
  return x;
}

// Reduces each of N values over the block, in a fixed order. There is one barrier, so two calls in
// a row need different `shared` arrays.
template <class Combine, int N>
SUNFORMER_DEVICE void OverBlock(float (&x)[N], float (&shared)[N][32]) {
  const int lane = threadIdx.x % 32;
  SUNFORMER_UNROLL
  for (int i = 0; i < N; ++i) {
    x[i] = OverLanes<Combine>(x[i]);
    if (lane == 0) shared[i][threadIdx.x / 32] = x[i];
  }
  __syncthreads();
  SUNFORMER_UNROLL
  for (int i = 0; i < N; ++i) {
    x[i] = OverLanes<Combine>(lane < blockDim.x / 32 ? shared[i][lane] : Combine::kNothing);
  }
}

}  // namespace sunformer::cuda
