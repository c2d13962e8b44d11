"""Reads from a `KernelConfig` the back end and the tiles of each op."""

from typing import Any

from sunformer.config.fields import KernelConfig
from sunformer.errors import UserError

# Each of these registers our back ends for its op.
from sunformer.ops import activation, adamw, attention, cross_entropy, linear, norm  # noqa: F401
from sunformer.ops.dispatch import AUTO, OPS, OURS, Backend

# Each field's ops. The first field that names a back end with the op decides.
_FIELDS = {
    "attention_backend": ("attention",),
    "product_backend": ("linear", "linear_cross_entropy"),
    "backend": OPS,
}


def backend_for(kernels: KernelConfig, op: str) -> str:
    """Returns the name of the back end that the config gives an op, or "auto"."""
    names = (getattr(kernels, field) for field, ops in _FIELDS.items() if op in ops)
    return next((name for name in names if op in Backend.named(name).ops), "auto")


def custom_backends(kernels: KernelConfig) -> KernelConfig | None:
    """Keeps only the back ends that are the user's, and so part of the model, if there are any."""
    names = {field: getattr(kernels, field) for field in _FIELDS}
    custom = {field: name for field, name in names.items() if name not in OURS}
    if "backend" in custom:  # it must not get the ops that another field kept from it
        custom = {field: "xla" for field, name in names.items() if name != "auto"} | custom
    return KernelConfig(**custom) if custom else None


def attention_options(kernels: KernelConfig) -> dict[str, Any]:
    """Returns the keyword arguments of `attention` that the config sets."""
    return {
        "backend": backend_for(kernels, "attention"),
        "fusion": kernels.attention_fusion,
        "tiles": (kernels.query_tile, kernels.key_tile),
    }


def matmul_options(kernels: KernelConfig, op: str = "linear") -> dict[str, Any]:
    """Returns the keyword arguments of `linear`, or of the fused loss, that the config sets."""
    tiles = kernels.product_rows, kernels.product_depth
    return {"backend": backend_for(kernels, op), "tiles": tiles}


def check_backends(kernels: KernelConfig) -> None:
    """Refuses a back end that would run nothing, or cannot run on this machine."""
    for field, ops in _FIELDS.items():
        name = getattr(kernels, field)
        backend = Backend.named(name)
        if backend is AUTO:
            continue
        idle = backend.ops.keys().isdisjoint(ops) and f"it has no {' or '.join(ops)}"
        if reason := idle or backend.unavailable() or backend.misplaced():
            raise UserError(f"kernels.{field}={name!r} cannot run: {reason}. Use 'auto'.")
