#!/usr/bin/env bash
# `make gpu`: builds the kernels, runs `sunformer check`, and then each benchmark in its own process.
# usage: experiments/gpu/run.sh PYTHON PARTS [--toy]
set -uo pipefail
python=$1
parts=${2:-check,whole_rows,packed_records,gpt2,breakdown,float8,int8}
shift 2
build=build/gpu
out=results/gpu
mkdir -p $build $out

headers=$("$python" -c 'import jax; print(jax.ffi.include_dir())') || exit
if cmake -S . -B $build -DCMAKE_BUILD_TYPE=Release -DXLA_INCLUDE="$headers" >$out/build.log 2>&1 &&
  cmake --build $build --parallel "$(getconf _NPROCESSORS_ONLN)" >>$out/build.log 2>&1 &&
  [ -f $build/libsunformer_kernels.so ]; then
  export SUNFORMER_KERNELS=$PWD/$build/libsunformer_kernels.so
else
  echo "The kernels were not built (see $out/build.log), so any that are installed are used." >&2
fi

status=0
for part in ${parts//,/ }; do
  if [ "$part" = check ]; then
    "$python" -m sunformer check | tee $out/check.json
  else
    "$python" -m experiments.gpu --parts="$part" --out="$out/$part" "$@"
  fi || { echo "$part FAILED" >&2; status=1; }
done
exit $status
