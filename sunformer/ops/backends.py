"""The settings that name a back end for each of a model's ops."""

import dataclasses
from typing import Any, Literal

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


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """How a model's ops run. Every choice among ours gives the same result to rounding."""

    backend: str = "auto"  # or xla, native, your own or module:name; for each op that it has
    attention_backend: str = "auto"  # the same, or cuda or cudnn
    attention_fusion: Literal["auto", "none", "coarse", "fine"] = "auto"
    query_tile: int | None = None
    key_tile: int | None = None
    product_backend: str = "auto"  # of linear layers and the loss
    product_rows: int | None = None
    product_depth: int | None = None
    loss_chunk: int | None = None  # tokens whose logits exist at once

    def backend_of(self, op: str) -> str:
        names = (getattr(self, field) for field, ops in _FIELDS.items() if op in ops)
        return next((name for name in names if op in Backend.named(name).ops), "auto")

    def of_the_user(self) -> "KernelConfig | None":
        """Keeps only the back ends that are not ours, and so part of the model, if any."""
        names = {field: getattr(self, field) for field in _FIELDS}
        own = {field: name for field, name in names.items() if name not in OURS}
        if "backend" in own:  # it must not get the ops that another field kept from it
            own = {field: "xla" for field, name in names.items() if name != "auto"} | own
        return KernelConfig(**own) if own else None

    def for_attention(self) -> dict[str, Any]:
        backend, tiles = self.backend_of("attention"), (self.query_tile, self.key_tile)
        return {"backend": backend, "fusion": self.attention_fusion, "tiles": tiles}

    def for_matmuls(self, op: str = "linear") -> dict[str, Any]:
        return {"backend": self.backend_of(op), "tiles": (self.product_rows, self.product_depth)}

    def check(self) -> None:
        """Refuses a back end that would run nothing, or cannot run on this machine."""
        for field, ops in _FIELDS.items():
            if (backend := Backend.named(name := getattr(self, field))) is AUTO:
                continue
            idle = backend.ops.keys().isdisjoint(ops) and f"it has no {' or '.join(ops)}"
            if reason := idle or backend.unavailable() or backend.misplaced():
                raise UserError(f"kernels.{field}={name!r} cannot run: {reason}. Use 'auto'.")
