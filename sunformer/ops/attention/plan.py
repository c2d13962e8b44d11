"""Resolves "auto": which back end, fusion and tiles a call gets on each platform."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from sunformer.ops.attention import block_sparse, cuda, cudnn, native, xla  # noqa: F401  (back ends)
from sunformer.ops.attention.problem import Operands, Options
from sunformer.ops.attention.tiling import AttentionPlan
from sunformer.ops.dispatch import (
    CUDA,
    CUDNN,
    NATIVE,
    Backend,
    RefusedError,
    choose,
    default_platform,
)
from sunformer.ops.tiles import Tiles

FUSIONS = ("auto", "none", "coarse", "fine")
# In scores. Past this, "auto" prefers XLA's linear memory to cuDNN's speed.
_MAX_DENSE_MASK = 1 << 30

Plans = dict[str, AttentionPlan]  # keyed as for `lax.platform_dependent`
_recording = contextvars.ContextVar[list[AttentionPlan] | None]("recording", default=None)


@contextlib.contextmanager
def recording(into: list[AttentionPlan]) -> Iterator[None]:
    """Appends to `into` the plan, on the default device, of each call traced in the block."""
    token = _recording.set(into)
    try:
        yield
    finally:
        _recording.reset(token)


def record(plans: Plans) -> None:
    """Adds the default device's plan to the active `recording`, if there is one."""
    if (recorded := _recording.get()) is None:
        return None
    if plan := plans.get(default_platform()) or plans.get("default"):
        return recorded.append(plan)
    (only,) = plans.values()
    raise RefusedError(only.backend, "attention", str(Backend.named(only.backend).misplaced()))


def check_fusion(fusion: str) -> None:
    if fusion not in FUSIONS:
        raise ValueError(f"fusion must be one of {FUSIONS}, got {fusion!r}")


def _on_gpu(operands: Operands, options: Options) -> list[Backend]:
    """Returns the GPU back ends for "auto" to try, fastest first.

    Both need static sizes, which an exported program may not have.
    """
    if any(map(jax.export.is_symbolic_dim, (*operands.q.shape, *operands.k.shape))):
        return []
    if cudnn.dense_mask_size(operands, options) > _MAX_DENSE_MASK:
        return [CUDA]
    if cudnn.is_direct(operands, options):
        return [CUDNN, CUDA]
    return [CUDA, CUDNN]


def plan_by_platform(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None = None
) -> Plans:
    """Returns and records the call's plan on each platform. Raises if a named back end refuses."""
    check_fusion(fusion)
    among = [NATIVE, *_on_gpu(operands, options)] if backend == "auto" else []
    choice = choose("attention", backend, operands, options, fusion, among=among)
    plans = {platform: x.plan(operands, fusion, tiles) for platform, x in choice.kernels.items()}
    if operands.has_mods and fusion != "none":
        plans = {
            k: block_sparse.plan(x, operands, options, fusion, tiles) for k, x in plans.items()
        }
    record(plans)
    return plans
