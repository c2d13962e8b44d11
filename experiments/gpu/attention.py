"""Causal attention in bfloat16, forward and backward, on whole rows and on packed records."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import sunformer
from experiments.attention_contenders import Call, Contenders, both_ways
from experiments.findings import Finding, Row, raw, table
from experiments.gpu.finetuning import packed, record_lengths
from experiments.workloads import per_call
from sunformer.ops import cuda
from sunformer.perf.timing import Timing, alternate
from sunformer.trees import Tree
from third_party import torch_gpu

LENGTHS = (512, 1024, 2048, 4096, 8192, 16_384)
_QUEUED = 20  # calls between two waits, so that the host's share is hidden as it is in training
_ROUNDS = 5
Index = tuple[np.ndarray, ...]


def _inputs(*shape: int) -> list[np.ndarray]:
    """Returns q, k, v and the output's cotangent."""
    return list(np.array(jax.random.normal(jax.random.key(0), (4, *shape), jnp.bfloat16)))


def _ours(inputs: list[np.ndarray], backend: str, segments: np.ndarray | None = None) -> Call:
    options = {"causal": True, "segment_ids": jax.device_put(segments), "backend": backend}
    program, arguments = both_ways(sunformer.attention, jax.device_put(inputs), **options)
    return functools.partial(jax.jit(program), *arguments)


def _require_same(ours: Tree, theirs: Tree, at: Index = (), their_at: Index = ()) -> None:
    """Checks that the outputs and dk agree, at those indices of each."""
    for number in (0, 2):
        a = np.asarray(jax.tree.leaves(ours)[number])[at].astype(np.float32)
        b = torch_gpu.to_numpy(theirs[number])[their_at]
        np.testing.assert_array_less(np.linalg.norm(a - b), 0.02 * np.linalg.norm(b))


def _race(ours: Contenders, theirs: Contenders) -> dict[str, Timing]:
    def queued(call: Call, wait: Callable[[Tree], object]) -> None:
        for _ in range(_QUEUED):
            last = call()
        wait(last)

    calls = {k: functools.partial(queued, x, jax.block_until_ready) for k, x in ours.items()}
    calls |= {k: functools.partial(queued, x, torch_gpu.wait) for k, x in theirs.items()}
    for call in calls.values():
        call()
    timings = alternate(calls, _ROUNDS, turn_seconds=0.03, settle_seconds=0)
    return per_call(timings, _QUEUED)


def _milliseconds(timings: dict[str, Timing]) -> dict[str, str]:
    return {f"{name}, ms": f"{x.seconds * 1e3:.3f}" for name, x in timings.items()}


def _over_best(timings: dict[str, Timing], names: Contenders) -> str:
    return f"{min(timings['ours'].speedup_over(timings[name]) for name in names):.2f}×"


def whole_rows(toy: bool) -> Finding:
    tokens, width = (128, 128) if toy else (32_768, 2048)
    rows, results, gpu = list[Row](), {}, cuda.gpu()
    for E in (64, 128):
        flat = _inputs(tokens, width // E, E)
        for T in (64,) if toy else LENGTHS:
            inputs = [x.reshape(-1, T, *x.shape[1:]) for x in flat]
            ours = {"ours": _ours(inputs, "auto")}
            ours |= {"our CUDA kernel": _ours(inputs, "cuda")} if gpu and gpu.has_kernels else {}
            theirs = {f"PyTorch {x}": torch_gpu.causal(x, inputs) for x in torch_gpu.KERNELS}
            if toy or T in (LENGTHS[0], LENGTHS[-1]):
                for call in ours.values():
                    _require_same(call(), theirs["PyTorch FlashAttention"]())
            timings = _race(ours, theirs)
            rate = 3.5 * 2 * tokens * (T + 1) * width / timings["ours"].seconds
            row = {"E": E, "T": T} | _milliseconds(timings) | {"our TFLOP/s": f"{rate / 1e12:.0f}"}
            rows.append(row | {"over the best PyTorch": _over_best(timings, theirs)})
            results[f"E={E}, T={T}"] = raw(timings)
    return table(f"Causal attention on {tokens:,} tokens of width {width:,}", rows, results)


def packed_records(toy: bool) -> Finding:
    """PyTorch pads on the right to the longest."""
    rows, results, gpu = [], {}, cuda.gpu()
    for count, median, length in [(6, 12, 64)] if toy else [(256, 64, 512), (64, 256, 2048)]:
        lengths = record_lengths(count, median, length)
        records, places = packed(lengths, length)
        padded = _inputs(count, lengths.max(), 16, 64)
        padded[3][np.arange(lengths.max()) >= lengths[:, None]] = 0  # padding has no loss
        inputs = [x[records - 1, places] for x in padded]

        ours = {"ours": _ours(inputs, "auto", records)}
        ours |= (
            {"ours on cuDNN": _ours(inputs, "cudnn", records)} if gpu and gpu.has_bfloat16 else {}
        )
        theirs = {f"padded {x}": torch_gpu.causal(x, padded) for x in torch_gpu.KERNELS}
        real = np.nonzero(records)
        for call in ours.values():
            _require_same(
                call(), theirs["padded FlashAttention"](), real, (records[real] - 1, places[real])
            )
        flex = {"packed FlexAttention": torch_gpu.packed(records, inputs)} if gpu else {}
        timings = _race(ours, theirs | flex)
        row = {"records": f"{count} of {lengths.mean():.0f} tokens, up to {lengths.max()}"}
        row |= _milliseconds(timings) | {"over the best padded": _over_best(timings, theirs)}
        rows.append(row | ({"over FlexAttention": _over_best(timings, flex)} if flex else {}))
        results[row["records"]] = raw(timings)
    return table("Causal attention on records, with 16 heads of 64", rows, results)
