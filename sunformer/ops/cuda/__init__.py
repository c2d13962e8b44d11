"""What this process's NVIDIA GPU can run, and the CUDA kernels of the optional build."""

import ctypes
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax

from sunformer.ops import ffi
from sunformer.ops.sharding import Arrays

NOT_BUILT = (
    "sunformer was installed without its CUDA kernels, or with a toolkit newer than the driver; "
    "reinstall it on this machine with nvcc 12 or newer on the PATH"
)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The capabilities of an NVIDIA GPU. Every choice that depends on the card reads this."""

    capability: tuple[int, int]
    is_built: bool  # whether our kernels are there for its driver
    name: str = ""  # such as "NVIDIA H200"

    @property
    def has_bfloat16(self) -> bool:
        """Returns whether it is Ampere or newer, which cuDNN's attention and ours need too."""
        return self.capability >= (8, 0)

    @property
    def has_kernels(self) -> bool:
        return self.is_built and self.has_bfloat16

    @property
    def largest_head(self) -> int:
        """Returns the largest head size of flash attention here.

        Tiles of 256 need the shared memory of an H100 or a B200.
        """
        return 256 if self.capability[0] in (9, 10) else 128


def gpu() -> Gpu | None:
    """Returns the GPU that JAX runs on by default, or None if that is not one of NVIDIA's."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    major, minor = map(int, device.compute_capability.split("."))
    return Gpu((major, minor), _library() is not None, device.device_kind)


def unsuitable() -> str | None:
    """Returns why neither our kernels nor cuDNN's attention can run here, or None."""
    if (card := gpu()) is None:
        return f"it needs an NVIDIA GPU, and JAX is running on {jax.default_backend()}"
    return None if card.has_bfloat16 else "it needs an Ampere GPU or a newer one"


def unavailable() -> str | None:
    """Returns why our CUDA kernels cannot run here, or None."""
    card = gpu()
    return None if card and card.has_kernels else unsuitable() or NOT_BUILT


def compiler_options() -> dict[str, bool] | None:
    """Returns `jit` options that send a GPU's matmuls to cuBLAS, or None with no GPU.

    Otherwise XLA would compile and time dozens of kernels for each.
    """
    return {"xla_gpu_enable_triton_gemm": False} if gpu() else None


@functools.cache
def _library() -> ctypes.CDLL | None:
    if (library := ffi.load("libsunformer_cuda.so")) is None:
        return None
    library.SunformerCudaRuns.restype = ctypes.c_bool
    return library if library.SunformerCudaRuns() else None


@functools.cache
def _register(symbol: str) -> None:
    """Registers a handler with XLA, if the CUDA library is there.

    Lowering needs no handler, so a machine with no GPU can still look at a GPU's program.
    """
    if library := _library():
        ffi.register(library, symbol, "CUDA")


def call(
    symbol: str,
    operands: Sequence[jax.Array | None],
    results: Mapping[str, ffi.Shaped | None],
    aliases: dict[int, int] | None = None,
    **attributes: ffi.Attribute,
) -> Arrays:
    """Calls a CUDA handler of this folder through `ffi.call`, registering it first."""
    _register(symbol)
    return ffi.call(symbol, operands, results, aliases, **attributes)
