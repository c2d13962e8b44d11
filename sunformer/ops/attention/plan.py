"""Resolves "auto": which back end, fusion and tiles a call gets on each platform."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from sunformer.errors import UserError
from sunformer.ops import cuda, native
from sunformer.ops.attention import cudnn
from sunformer.ops.attention.cuda import TILE
from sunformer.ops.attention.problem import Operands, Options
from sunformer.ops.attention.tiling import choose_tiling
from sunformer.ops.tiles import Tiles, with_defaults
from sunformer.perf.machine import fast_memory_bytes

FUSIONS = ("auto", "none", "coarse", "fine")
BACKENDS = ("auto", "xla", "native", "cuda", "cudnn")

# XLA holds a tile's scores whole, for every head at once, and pays for each trip round a loop. Its
# best tiles therefore do not follow a core's cache. These sizes give 512 x 512 at head size 64.
_XLA_FAST_MEMORY = 1 << 20
_XLA_COARSE_QUERIES = 256
_MOST_WRITTEN_OUT = (
    1 << 30
)  # scores; past this, "auto" prefers XLA's linear memory to cuDNN's speed


@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """How a call runs. Tiles are None where there are none, or where cuDNN chooses them."""

    backend: str
    fusion: str
    query_tile: int | None = None
    key_tile: int | None = None
    instruction_set: str | None = None  # of the native back end


Plans = dict[str, AttentionPlan]  # keyed as for `lax.platform_dependent`
_GPU_PLANS = {
    "cuda": AttentionPlan("cuda", "fine", TILE, TILE),
    "cudnn": AttentionPlan("cudnn", "fine"),
}
_recording = contextvars.ContextVar[list[AttentionPlan] | None]("recording", default=None)


@contextlib.contextmanager
def recording(into: list[AttentionPlan]) -> Iterator[None]:
    """Lists how each call that is traced meanwhile will run on the default device."""
    token = _recording.set(into)
    try:
        yield
    finally:
        _recording.reset(token)


def on_default_device(plans: Plans) -> AttentionPlan:
    platform = "cuda" if cuda.gpu() else jax.default_backend()
    if plan := plans.get(platform) or plans.get("default"):
        return plan
    ((needed, plan),) = plans.items()
    raise _refused(plan.backend, f"it runs on {needed}, and JAX is running on {platform}")


def plan_by_platform(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None = None
) -> Plans:
    """A named back end that cannot run raises."""
    plans = _default_plans(operands, options, fusion, backend)
    plans = {platform: _with_tiles(plan, tiles) for platform, plan in plans.items()}
    if (recorded := _recording.get()) is not None:
        recorded.append(on_default_device(plans))
    return plans


def _with_tiles(plan: AttentionPlan, tiles: Tiles | None) -> AttentionPlan:
    if plan.backend in _GPU_PLANS or plan.query_tile is None or plan.key_tile is None:
        return plan
    queries, keys = with_defaults(tiles, (plan.query_tile, plan.key_tile))
    keys = plan.key_tile if plan.fusion == "coarse" else keys
    return dataclasses.replace(plan, query_tile=queries, key_tile=keys)


def _refused(backend: str, reason: str) -> UserError:
    return UserError(f"backend={backend!r} cannot run this call: {reason}. Use 'auto'.")


def _default_plans(operands: Operands, options: Options, fusion: str, backend: str) -> Plans:
    for name, value, known in (("fusion", fusion, FUSIONS), ("backend", backend, BACKENDS)):
        if value not in known:
            raise ValueError(f"{name} must be one of {known}, got {value!r}")

    if backend in _GPU_PLANS:
        if reason := _gpu_refusal(backend, operands, options, fusion):
            raise _refused(backend, reason)
        return {"cuda": _GPU_PLANS[backend]}
    if backend == "native":
        if reason := _native_refusal(fusion):
            raise _refused(backend, reason)
        return {"cpu": _native_plan(operands, fusion)}

    plans = {"default": _xla_plan(operands, fusion)}
    if backend == "auto" and fusion != "none":
        if native.available():
            plans["cpu"] = _native_plan(operands, fusion)
        for name in _fastest_on_gpu(operands, options):
            if not _gpu_refusal(name, operands, options, fusion):
                return plans | {"cuda": _GPU_PLANS[name]}
    return plans


def _fastest_on_gpu(operands: Operands, options: Options) -> list[str]:
    if cudnn.is_direct(operands, options):
        return ["cudnn", "cuda"]
    return ["cuda", *["cudnn"] * (cudnn.written_out(operands, options) <= _MOST_WRITTEN_OUT)]


def _gpu_refusal(backend: str, operands: Operands, options: Options, fusion: str) -> str | None:
    E, gpu = operands.q.shape[3], cuda.gpu()
    reasons = {
        f"its fusion is fine, not {fusion!r}": fusion not in ("auto", "fine"),
        "it takes only bfloat16 and float16": operands.q.dtype == jnp.float32,
        f"its head size is a multiple of 8, not {E}": E % 8 != 0,
    }
    if backend == "cudnn":
        reasons |= {
            "it has no softcap": options.softcap is not None,
            "its dropout bits differ from ours": operands.seeds is not None,
            "its scale is positive": options.scale <= 0,
            f"its head size is at most 128, or 256, and not {E}": E > 128 and E != 256,
        }
    if gpu is None:
        reasons[f"it needs an NVIDIA GPU, and JAX is running on {jax.default_backend()}"] = True
    else:
        reasons |= {
            "it needs an Ampere GPU or a newer one": not gpu.has_bfloat16,
            f"its head size is at most {gpu.largest_head} on this GPU": gpu.largest_head < E,
            cuda.NOT_BUILT: backend == "cuda" and not gpu.is_built,
        }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _native_refusal(fusion: str) -> str | None:
    if fusion == "none":
        return "its kernels are fused, and fusion='none' runs on XLA"
    return None if native.library() else native.NOT_BUILT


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
