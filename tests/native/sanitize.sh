#!/usr/bin/env bash
# Tests the spinning pool under ThreadSanitizer, and then runs the native tests with the kernels
# built under AddressSanitizer. Linux and GCC.
# usage: tests/native/sanitize.sh PYTHON
set -euo pipefail
python=$1
build=build/asan

mkdir -p $build
g++ -std=c++20 -O1 -g -Wall -Wextra -fsanitize=thread -pthread -Isunformer/ops/native \
  tests/native/spin_pool_test.cc -o $build/spin_pool_test
# ThreadSanitizer may not start under high-entropy ASLR. Some containers forbid turning that off.
launcher=(setarch "$(uname -m)" -R)
"${launcher[@]}" true 2>/dev/null || launcher=(env)
TSAN_OPTIONS=halt_on_error=1 "${launcher[@]}" $build/spin_pool_test

# With -O1, the unrolled kernels take ten times as long to compile.
cmake -S . -B $build -DCMAKE_CXX_COMPILER=g++ -DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=address" \
  -DXLA_INCLUDE="$("$python" -c 'import jax; print(jax.ffi.include_dir())')" >/dev/null
cmake --build $build --parallel 2

# Python is not instrumented, so the runtime is preloaded. It needs libstdc++ to find __cxa_throw.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 SUNFORMER_KERNELS="$PWD/$build/libsunformer_kernels.so" \
  "$python" -m pytest --quiet --capture=sys --numprocesses=2 -m "not slow" -k "native and not xla" \
  tests/ops/attention/test_values.py tests/ops/attention/test_native.py \
  tests/ops/test_layers.py tests/ops/test_int8.py tests/ops/test_adamw.py tests/ops/test_wire.py \
  tests/ops/test_groups.py tests/ops/test_decoding.py
