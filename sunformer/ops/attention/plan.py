"""Resolves "auto": which back end, fusion and tiles a call gets on each platform."""

import dataclasses

from sunformer.ops import native
from sunformer.ops.attention import cudnn
from sunformer.ops.attention.problem import Operands, Options
from sunformer.ops.attention.tiling import choose_tiling
from sunformer.ops.tiles import Tiles, with_defaults
from sunformer.perf.machine import fast_memory_bytes

FUSIONS = ("auto", "none", "coarse", "fine")
BACKENDS = ("auto", "xla", "native", "cudnn")

# XLA holds a tile's scores whole, for every head at once, and pays for each trip round a loop. Its
# best tiles therefore do not follow a core's cache. These sizes give 512 x 512 at head size 64.
_XLA_FAST_MEMORY = 1 << 20
_XLA_COARSE_QUERIES = 256


@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """How a call runs. Tiles are None where there are none, or where cuDNN chooses them."""

    backend: str
    fusion: str
    query_tile: int | None = None
    key_tile: int | None = None
    instruction_set: str | None = None  # of the native back end


def plan_by_platform(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None = None
) -> dict[str, AttentionPlan]:
    """Plans keyed as for `lax.platform_dependent`. A named back end that cannot run raises."""
    plans = _default_plans(operands, options, fusion, backend)
    return {platform: _with_tiles(plan, tiles) for platform, plan in plans.items()}


def _with_tiles(plan: AttentionPlan, tiles: Tiles | None) -> AttentionPlan:
    if plan.query_tile is None or plan.key_tile is None:
        return plan
    queries, keys = with_defaults(tiles, (plan.query_tile, plan.key_tile))
    keys = plan.key_tile if plan.fusion == "coarse" else keys
    return dataclasses.replace(plan, query_tile=queries, key_tile=keys)


def _default_plans(
    operands: Operands, options: Options, fusion: str, backend: str
) -> dict[str, AttentionPlan]:
    for name, value, known in (("fusion", fusion, FUSIONS), ("backend", backend, BACKENDS)):
        if value not in known:
            raise ValueError(f"{name} must be one of {known}, got {value!r}")

    if backend == "cudnn":
        if reason := _cudnn_refusal(operands, options, fusion):
            raise ValueError(f"backend='cudnn' cannot run this call: {reason}. Use 'auto'.")
        return {"cuda": AttentionPlan("cudnn", "fine")}
    if backend == "native":
        if reason := _native_refusal(fusion):
            raise ValueError(f"backend='native' cannot run this call: {reason}. Use 'auto'.")
        return {"cpu": _native_plan(operands, fusion)}

    plans = {"default": _xla_plan(operands, fusion)}
    if backend == "auto" and fusion != "none":
        if native.available():
            plans["cpu"] = _native_plan(operands, fusion)
        if not _cudnn_refusal(operands, options, fusion):
            plans["cuda"] = AttentionPlan("cudnn", "fine")
    return plans


def _native_refusal(fusion: str) -> str | None:
    if fusion == "none":
        return "its kernels are fused, and fusion='none' runs on XLA"
    return None if native.library() else native.NOT_BUILT


def _cudnn_refusal(operands: Operands, options: Options, fusion: str) -> str | None:
    if fusion not in ("auto", "fine"):
        return f"its fusion is fine, not {fusion!r}"
    return cudnn.refusal(operands, options)


def _native_plan(operands: Operands, fusion: str) -> AttentionPlan:
    (_, T, _, E), S = operands.q.shape, operands.k.shape[1]
    isa = native.instruction_set()
    narrow = native.is_paired(isa, operands.q.dtype.name)
    tiling = choose_tiling(
        T, S, E, fast_memory_bytes(), fusion=fusion, operand_bytes=2 if narrow else 4
    )
    return AttentionPlan("native", *tiling, isa)


def _xla_plan(operands: Operands, fusion: str) -> AttentionPlan:
    if fusion == "none":
        return AttentionPlan("xla", "none")
    (_, T, _, E), S = operands.q.shape, operands.k.shape[1]
    tiling = choose_tiling(T, S, E, _XLA_FAST_MEMORY, fusion=fusion)
    rows = _XLA_COARSE_QUERIES if tiling.fusion == "coarse" else tiling.key_tile
    return AttentionPlan("xla", tiling.fusion, min(rows, tiling.query_tile), tiling.key_tile)
