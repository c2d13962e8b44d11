"""What pip's three CMake steps install, under compilers that can and cannot build the kernels."""

import os
import shutil
import subprocess
from pathlib import Path

import jax
import pytest

from sunformer.ops import native

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("g++")), reason="needs cmake and g++"
)

# It refuses one argument, and takes each of our sources for an empty one, which is quick.
COMPILER = """#!/bin/sh
for argument; do
  shift
  case $argument in
    {refused}) echo "error: $argument is beyond this compiler" >&2; exit 1 ;;
    */ops/native/*.cc) set -- "$@" -x c++ /dev/null ;;
    *) set -- "$@" "$argument" ;;
  esac
done
exec g++ "$@"
"""


def cmake(*arguments):
    environment = os.environ | {"SUNFORMER_CUDA": "0"}
    return subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)


def configure(folder, refused, *options):
    compiler = folder / "compiler"
    compiler.write_text(COMPILER.format(refused=refused))
    compiler.chmod(0o755)
    options += f"-DCMAKE_CXX_COMPILER={compiler}", f"-DXLA_INCLUDE={jax.ffi.include_dir()}"
    done = cmake("-S", ROOT, "-B", folder / "build", "-DCMAKE_BUILD_TYPE=Release", *options)
    assert not done.returncode, done.stderr
    return folder / "build"


@pytest.mark.parametrize(
    ("refused", "installed"),
    [
        ("nothing", ["libsunformer_kernels.so"]),
        ("*/comm_ffi.cc", []),
        ("-mavx512bf16|-march=armv8.2-a+dotprod", []),
    ],
)
def test_pip_installs_the_kernels_if_they_build_and_goes_on_if_not(refused, installed, tmp_path):
    build = configure(tmp_path, refused, "-DSKBUILD=2")
    for step in (["--build", build], ["--install", build, "--prefix", tmp_path / "site"]):
        done = cmake(*step)
        assert not done.returncode, done.stdout + done.stderr
    assert [x.name for x in tmp_path.glob("site/sunformer/ops/native/*")] == installed
    assert ("cannot build the kernels" in done.stderr) == (not installed)


def test_plain_cmake_stops_at_an_error(tmp_path):
    assert cmake("--build", configure(tmp_path, "*/kernels.cc")).returncode


def test_this_install_has_the_kernels():
    """Otherwise a slip in the C++ would only make their tests skip."""
    version = subprocess.check_output(["g++", "-dumpversion"], text=True)
    if int(version.split(".")[0]) < 10:
        pytest.skip("needs GCC 10")
    assert native.library(), "pip left the kernels out; `pip install -v` shows the compiler's error"
