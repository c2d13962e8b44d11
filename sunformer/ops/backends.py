"""How the ops that work row by row choose between their own kernels and XLA."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax

from sunformer.errors import UserError
from sunformer.ops import cuda, ffi, native
from sunformer.ops.sharding import Arrays, Axes, Kernel, call_per_row, rows_of

BACKENDS = ("auto", "xla", "native")


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """How a model's ops run. Every choice gives the same result to rounding."""

    backend: Literal["auto", "xla", "native"] = "auto"  # of every op not named below
    attention_backend: Literal["auto", "xla", "native", "cuda", "cudnn"] = "auto"
    attention_fusion: Literal["auto", "none", "coarse", "fine"] = "auto"
    query_tile: int | None = None
    key_tile: int | None = None
    product_backend: Literal["auto", "xla", "native"] = "auto"
    product_rows: int | None = None
    product_depth: int | None = None
    loss_chunk: int | None = None  # tokens whose logits exist at once

    def for_attention(self) -> dict[str, Any]:
        backend = self.backend if self.attention_backend == "auto" else self.attention_backend
        tiles = self.query_tile, self.key_tile
        return {"backend": backend, "fusion": self.attention_fusion, "tiles": tiles}

    def for_products(self) -> dict[str, Any]:
        backend = self.backend if self.product_backend == "auto" else self.product_backend
        return {"backend": backend, "tiles": (self.product_rows, self.product_depth)}


@dataclasses.dataclass(frozen=True)
class Backend:
    isa: str | None  # of the native kernels; None for XLA on a CPU
    cpu_only: bool = False
    gpu: cuda.Gpu | None = None  # if there is one that our kernels run on

    @classmethod
    def named(cls, name: str) -> "Backend":
        if name not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
        if name == "xla":
            return cls(None)
        if name == "native":
            if not native.library():
                raise UserError(f"backend='native' cannot run: {native.NOT_BUILT}. Use 'auto'.")
            return cls(native.instruction_set(), cpu_only=True)
        isa, gpu = native.instruction_set() if native.available() else None, cuda.gpu()
        return cls(isa, gpu=gpu if gpu and gpu.has_kernels else None)

    def run(
        self,
        on_xla: Kernel,
        on_native: Kernel,
        arrays: Mapping[str, Any],
        axes: Axes,
        on_cuda: Kernel | None = None,
    ) -> Arrays:
        """The platform decides when the call is lowered. Arrays that are None are left out."""
        given = present(arrays)
        kernels = present({"cpu": self.isa and on_native, "cuda": on_cuda if self.gpu else None})
        if not kernels or not given[rows_of(given, axes)].size:
            return on_xla(given)
        return jax.lax.platform_dependent(
            given,
            default=None if self.cpu_only else on_xla,
            **{k: functools.partial(call_per_row, x, axes=axes) for k, x in kernels.items()},
        )

    def call(
        self,
        symbol: str,
        operands: Sequence[jax.Array | None],
        results: Mapping[str, ffi.Shaped | None],
        aliases: dict[int, int] | None = None,
        **attributes: ffi.Attribute,
    ) -> Arrays:
        """`ffi.call`, for a handler of native/layers_ffi.cc."""
        return ffi.call(
            native.target(symbol), operands, results, aliases, isa=self.isa, **attributes
        )


def present(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arrays.items() if x is not None}


def as_rows(x: Any) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])
