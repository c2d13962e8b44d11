#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm, and runs a few tests of them on an Arm Python and JAX in QEMU.
# Needs Debian 12 with: apt-get install g++-aarch64-linux-gnu qemu-user cmake
# usage: tests/native/emulate_arm.sh PYTHON
set -euo pipefail
python=$1
build=$PWD/build/arm
root=$build/root

if [ ! -d "$root" ]; then  # downloads and unpacks into the build folder, and installs nothing
  mkdir -p "$build"/apt/{lists,archives}/partial
  touch "$build/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$build/apt"
    -o Dir::State::Lists="$build/apt/lists" -o Dir::State::status="$build/apt/status")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends --yes python3.11 libstdc++6
  for package in "$build"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  "$python" -m pip install --quiet --target "$build/site" --python-version 3.11 --only-binary=:all: \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 jax==0.10.2 flax==0.12.8 jaxtyping pytest
fi

cmake -S . -B "$build/kernels" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DXLA_INCLUDE="$build/site/jaxlib/include" >/dev/null
cmake --build "$build/kernels" --parallel 2

# Emulation is slow, so this runs a few tests that compile little.
PYTHONPATH="$build/site" SUNFORMER_KERNELS="$build/kernels/libsunformer_kernels.so" \
  qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3.11" -m pytest --verbose \
  --noconftest tests/native/test_smoke.py
