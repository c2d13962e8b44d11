// Makes an XLA FFI handler of a function that runs on the CPU's thread pool.
#pragma once

#include "buffers.h"
#include "dispatch.h"
#include "parallel_for.h"

namespace sunformer {

inline const InstructionSet& InstructionSetFor(const ffi::Dictionary& attributes) {
  const InstructionSet* found = FindInstructionSet(Attribute<std::string_view>(attributes, "isa"));
  Require(found, "isa", "is not supported by this processor");
  return *found;
}

inline const Kernels& KernelsFor(const ffi::Dictionary& attributes) {
  return InstructionSetFor(attributes).floats;
}

template <auto kRun>
ffi::Future Handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  try {
    Buffers buffers(operands, results);
    return kRun(pool, buffers, attributes);
  } catch (const std::invalid_argument& fault) {
    return Fail(ffi::Error::InvalidArgument(std::string("sunformer kernel: ") + fault.what()));
  }
}

inline auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace sunformer

// Exports run(pool, buffers, attributes) under the name `symbol`.
#define SUNFORMER_HANDLER(symbol, run)                                                         \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, sunformer::Handle<sunformer::run>, sunformer::Binding())
