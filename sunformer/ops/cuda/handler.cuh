// Makes an XLA FFI handler of a function that launches kernels on a stream.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "../native/buffers.h"

namespace sunformer::cuda {

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline int Multiprocessors() {
  int device, count;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// Calls run with a value of the dtype's own type.
template <class Run>
void WithType(DType dtype, Run run) {
  if (dtype == DType::kFloat32) return run(float{});
  dtype == DType::kBFloat16 ? run(nv_bfloat16{}) : run(half{});
}

template <class... Parameters, class... Arguments>
void Launch(void (*kernel)(Parameters...), Index blocks, int threads, int shared_bytes,
            cudaStream_t stream, Arguments... arguments) {
  Require(blocks <= INT32_MAX, "the call", "needs more blocks than a grid holds");
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  kernel<<<blocks, threads, shared_bytes, stream>>>(arguments...);
  Check(cudaGetLastError());
}

template <auto kRun>
ffi::Error Handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    Buffers buffers(operands, results);
    kRun(stream, buffers, attributes);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& fault) {
    return ffi::Error::InvalidArgument(std::string("sunformer kernel: ") + fault.what());
  } catch (const std::runtime_error& fault) {
    return ffi::Error::Internal(std::string("sunformer kernel: ") + fault.what());
  }
}

inline auto Binding() {
  using Stream = ffi::PlatformStream<cudaStream_t>;
  return ffi::Ffi::Bind().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace sunformer::cuda

// Exports run(stream, buffers, attributes) under the name `symbol`. It does nothing but launch
// kernels, so XLA may record it in a CUDA graph.
#define SUNFORMER_CUDA_HANDLER(symbol, run)                                                    \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, sunformer::cuda::Handle<sunformer::cuda::run>,         \
                                sunformer::cuda::Binding(),                                    \
                                {xla::ffi::Traits::kCmdBufferCompatible})
