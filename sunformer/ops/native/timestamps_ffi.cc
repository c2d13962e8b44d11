// Writes a timestamp to a pipe when a compiled step passes a point. parallel/timestamps.py reads
// it.
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

struct Timestamp {
  double seconds;
  std::int32_t phase, device;
};

std::atomic<int> listener = -1;

// Writes the time, the phase and the device. The results are the other operands, in place. They put
// the call between what makes those arrays and what uses them.
ffi::Error WriteTimestamp(ffi::BufferR0<ffi::S32> device, ffi::RemainingArgs, ffi::RemainingRets,
                          std::int32_t phase) {
  if (const int pipe = listener; pipe >= 0) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const Timestamp timestamp = {now.tv_sec + 1e-9 * now.tv_nsec, phase, *device.typed_data()};
    while (write(pipe, &timestamp, sizeof timestamp) < 0 && errno == EINTR) continue;
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" void SunformerSendMarksTo(int pipe) { listener = pipe; }  // called through ctypes
extern "C" XLA_FFI_Error* SunformerMark(XLA_FFI_CallFrame*);
#pragma GCC visibility pop

XLA_FFI_DEFINE_HANDLER_SYMBOL(SunformerMark, WriteTimestamp,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::int32_t>("phase"));
