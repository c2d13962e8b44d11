"""How the ops that work row by row choose between their native kernel and XLA."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from sunformer.ops import native
from sunformer.ops.sharding import Arrays, Axes, Kernel, call_per_row

BACKENDS = ("auto", "xla", "native")


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """How a model's ops run. Every choice gives the same result to rounding."""

    backend: Literal["auto", "xla", "native"] = "auto"  # of every op not named below
    attention_backend: Literal["auto", "xla", "native", "cudnn"] = "auto"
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
    isa: str | None  # of the native kernels; None for XLA on every platform
    cpu_only: bool = False

    @classmethod
    def named(cls, name: str) -> "Backend":
        if name not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
        if name == "native" and not native.library():
            raise ValueError(f"backend='native' cannot run: {native.NOT_BUILT}. Use 'auto'.")
        if name == "xla" or not native.available():
            return cls(None)
        return cls(native.instruction_set(), cpu_only=name == "native")

    def run(self, on_xla: Kernel, on_native: Kernel, arrays: Mapping[str, Any], axes: Axes) -> Any:
        """The platform decides when the call is lowered. Arrays that are None are left out."""
        given = present(arrays)
        if self.isa is None or not given["x"].size:
            return on_xla(given)
        return jax.lax.platform_dependent(
            given,
            cpu=lambda given: call_per_row(on_native, given, axes),
            default=None if self.cpu_only else on_xla,
        )

    def call(
        self,
        symbol: str,
        operands: list[jax.Array | None],
        results: Mapping[str, Any],
        aliases: dict[int, int] | None = None,
        **attributes: Any,
    ) -> Arrays:
        """Calls a handler of layers_ffi.cc. `results` has shapes and dtypes, or None if absent."""
        absent = jnp.zeros(0, jnp.float32)
        shapes = (absent if x is None else x for x in results.values())
        call = jax.ffi.ffi_call(
            native.target(symbol),
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes],
            input_output_aliases=aliases,
            vmap_method="sequential",
        )
        values = call(*(absent if x is None else x for x in operands), isa=self.isa, **attributes)
        return {
            name: x for name, x in zip(results, values, strict=True) if results[name] is not None
        }


def present(arrays: Mapping[str, Any]) -> Arrays:
    return {name: x for name, x in arrays.items() if x is not None}


def as_rows(x: Any) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])
