"""Times linear layers in float8 and in bfloat16, and writes the table that runs choose from."""

import functools
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from experiments.findings import Finding, Row, table
from experiments.workloads import per_call
from sunformer.files import write_atomically
from sunformer.ops import cuda
from sunformer.perf.timing import alternate
from sunformer.precision import float8_layers as choice
from sunformer.precision.policy import Policy

# Inputs and outputs of the blocks' layers. Add a model's here to let it take float8.
WIDTHS = [
    *[(768, 2304), (768, 768), (768, 3072), (3072, 768)],  # GPT-2 124M
    *[(1536, 2048), (1536, 1536), (1536, 8960), (8960, 1536)],  # Qwen2.5 1.5B
    *[(2048, 6144), (2048, 3072), (2048, 2048), (2048, 8192), (8192, 2048)],  # GPT, Llama 3.2 1B
    *[(4096, 6144), (4096, 4096), (4096, 14_336), (14_336, 4096)],  # Llama 3 8B
]
ROWS = (4096, 16_384)
_FORMATS = ("bfloat16", "float8")
_QUEUED, _ROUNDS = 10, 5
Sizes = tuple[int, int, int]  # rows, inputs and outputs


def _shapes(rows: int, inputs: int, outputs: int) -> list[tuple[int, int]]:
    return [(rows, inputs), (inputs, outputs), (rows, outputs)]


def _compile(sizes: Sizes, preset: str) -> jax.stages.Compiled:
    """Compiles a layer's three matmuls, with the gradient of its kernel in float32 as in a step."""

    def both_ways(x: jax.Array, kernel: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        y, pull_back = jax.vjp(Policy(preset).format("layer").linear, x, jnp.float32(kernel))
        return y, *pull_back(dy)

    arguments = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in _shapes(*sizes))
    return jax.jit(both_ways, compiler_options=cuda.compiler_options()).lower(*arguments).compile()


def _fault(programs: dict[str, jax.stages.Compiled], arguments: list[jax.Array]) -> str | None:
    """Returns why a shape's times must stay out of the table, or None."""
    # If XLA missed the pattern, it would multiply in a wider format and say nothing.
    calls = (programs["float8"].as_text() or "").count('target="__cublas$lt$matmul$f8"')
    if cuda.gpu() and calls != 3:
        return f"cuBLAS has {calls} of 3 matmuls in float8"
    for pair in zip(*(programs[x](*arguments) for x in _FORMATS), strict=True):
        wide, narrow = (np.float32(np.asarray(x)[::16]) for x in pair)
        error = np.linalg.norm(narrow - wide) / np.linalg.norm(wide)
        if not error <= choice.BUDGET:
            return f"it is off by {error:.1%}"
    return None


def float8_layers(toy: bool) -> Finding:
    every = [(32, 16, 48)] if toy else [(n, *x) for x, n in itertools.product(WIDTHS, ROWS)]
    with ThreadPoolExecutor() as pool:
        compiled = {x: {k: pool.submit(_compile, x, k) for k in _FORMATS} for x in every}
    noise = np.random.default_rng(0).standard_normal(1_000_003, "f").astype(jnp.bfloat16)

    def queued(program: jax.stages.Compiled, arguments: list[jax.Array]) -> None:
        for _ in range(_QUEUED):
            last = program(*arguments)
        jax.block_until_ready(last)

    rows, times = list[Row](), []
    for sizes, futures in compiled.items():
        programs = {name: x.result() for name, x in futures.items()}
        arguments = [
            jax.device_put(np.resize(np.roll(noise, 10_007 * number), shape))
            for number, shape in enumerate(_shapes(*sizes))
        ]
        fault = _fault(programs, arguments)
        calls = {name: functools.partial(queued, x, arguments) for name, x in programs.items()}
        timings = per_call(alternate(calls, _ROUNDS, turn_seconds=0.02, settle_seconds=0), _QUEUED)
        wide, narrow = (timings[x].seconds for x in _FORMATS)
        row: Row = dict(zip(("rows", "inputs", "outputs"), sizes, strict=True))
        row |= {f"{name}, ms": f"{x.seconds * 1e3:.3f}" for name, x in timings.items()}
        rows.append(row | {"speed": f"{wide / narrow:.2f}×", "left out since": fault or "-"})
        if not fault:
            times.append(choice.LayerTimes(*sizes, wide, narrow))

    gpu, text = cuda.gpu(), "A toy's times are not kept."
    stored = choice.table_with(gpu.name if gpu else "no GPU", times)
    if not times:
        text = "Every shape FAILED, so the table stays as it was."
    elif not toy:
        write_atomically(choice.TABLE, json.dumps(stored, indent=2) + "\n")
        text = f"Runs on this card now choose by sunformer/precision/{choice.TABLE.name}."
    return table("Linear layers in float8, forward and backward", rows, stored, text)
