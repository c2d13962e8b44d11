"""The roofline model of one device's step: FLOPs, memory traffic and saved activations."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sunformer.analysis.machines import Machine
from sunformer.data.batches import Work
from sunformer.models.architecture import Architecture
from sunformer.ops import int8
from sunformer.ops.attention import Tiling
from sunformer.ops.dtypes import dtype_of
from sunformer.precision.formats import Format
from sunformer.training.efficiency import (
    STEP_PASSES,
    Recomputed,
    attention_flops,
    attention_pairs,
    forward_flops,
)


class Kernel(NamedTuple):
    """The cost of some operations of one kind, over the forward and the backward pass."""

    kind: str
    flops: float
    traffic: float  # bytes to and from main memory
    operations: float
    saved: float = 0  # bytes that wait for the backward pass
    half: bool = False  # its matmuls are in 16 bits
    int8_share: float = 0  # of its FLOPs

    def repeated(self, count: float) -> "Kernel":
        """Returns the cost of `count` runs in turn, which save no more at once than one does."""
        work = {name: getattr(self, name) * count for name in ("flops", "traffic", "operations")}
        return self._replace(**work)

    def seconds(self, machine: Machine) -> dict[str, float]:
        """Returns the roofline time on one device, split into arithmetic, memory and launches."""
        rate = machine.product_half if self.half else machine.product_float32
        in_int8 = self.int8_share / (machine.product_int8 or machine.product_half)
        arithmetic = self.flops * (in_int8 + (1 - self.int8_share) / rate)
        times = {"arithmetic": arithmetic, "memory": self.traffic / machine.memory_bandwidth}
        times[min(times, key=times.__getitem__)] *= 1 - machine.overlap
        seconds = {f"{k} in {self.kind}": x * machine.devices_per_chip for k, x in times.items()}
        return seconds | {"starting operations": self.operations * machine.operation_seconds}


def attention_kernel(
    heads: float, T: int, S: int, E: int, tiling: Tiling, size: int, causal: bool, dropout: bool
) -> Kernel:
    """Returns the cost of flash attention, or of unfused attention, forward and backward.

    `heads` counts those of all examples, and `size` is the bytes of an operand's element.
    """
    fused = tiling.fusion != "none"
    scores = heads * attention_pairs(T, S, causal and fused)  # unfused, masked ones are computed
    flops = Recomputed(scores=fused).passes("attention/core") * attention_flops(scores, E)
    operands = heads * E * size * (T + S)  # a pass over q and k, or over v and the output
    if not fused:
        # Float32 scores are written and read around each matmul (7 passes), by the softmax (5),
        # and by a pass each way for the mask (4) and for dropout (4).
        passes = 16 + 4 * dropout
        traffic = 4 * passes * scores + 6 * operands
        return Kernel("attention", flops, traffic, passes / 2, 8 * scores, size == 2)

    def visits(length: int, tile: int) -> float:
        """Returns how often a pass over this side's tiles reads the whole of the other side."""
        tiles = -(-length // tile)
        return (tiles + 1) / 2 if causal else tiles

    forward = visits(T, tiling.query_tile) * S * 2 * size  # keys and values
    backward = visits(S, tiling.key_tile) * T * (2 * size + 8)  # q and d_out, and dq both ways
    traffic = heads * E * (forward + backward) + 4 * operands
    return Kernel("attention", flops, traffic, 2, 8 * heads * T, size == 2)


def model_kernels(
    a: Architecture,
    formats: Mapping[str, Format],
    weights: Mapping[str, int],
    work: Work,
    length: int,
    tiling: Tiling,
    loss_chunk: int,
) -> Iterator[tuple[str, Kernel]]:
    """Yields (layer, cost) for one micro-batch of full rows.

    `weights` counts each layer's parameters.
    """
    tokens = work.tokens
    for layer, forward in forward_flops(a, work).items():
        name, flops = layer.rpartition("/")[2], STEP_PASSES * forward
        dtype = formats[layer].activation_dtype if name == "core" else formats[layer].operand_dtype
        size = dtype_of(dtype).itemsize
        int8_share = sum(x in int8.FORMATS for x in formats[layer].products) / STEP_PASSES
        if name == "core":
            causal = a.causal and layer.startswith("blocks") and "cross" not in layer
            shape = tokens / length * a.heads, length, length, a.head_size
            yield layer, attention_kernel(*shape, tiling, size, causal, bool(a.dropout))
            qkv = tokens * (a.heads + 2 * a.kv_heads) * a.head_size * size
            yield layer, Kernel("element-wise work", 0, 4 * qkv, 4, qkv)  # split and concatenated
        elif name == "projection":
            classes = len(a.labels) or a.vocab_size
            chunks = math.ceil(work.predictions / loss_chunk)
            logits = work.predictions * classes
            traffic = 3 * (logits + work.predictions * a.width) * size
            traffic += 4 * chunks * classes * a.width * 4  # the table and its gradient
            saved = 4 * min(work.predictions, loss_chunk) * classes
            yield (
                layer,
                Kernel("products", flops, traffic, 3 * chunks, saved, size == 2, int8_share),
            )
            yield layer, Kernel("element-wise work", 0, 8 * logits, chunks)
        else:
            feeds_activation = name in ("hidden", "gate", "gate_up")
            count = 2 if name == "gate" else 1  # the layers that `forward_flops` counts as this one
            features = forward / (2 * tokens * a.width)  # on the side that is not the stream's
            # Each of a layer's three matmuls passes once over its two operands and its result.
            traffic = 3 * (tokens * (count * a.width + features) + count * weights[layer]) * size
            saved = 0
            if feeds_activation or name in ("qkv", "q", "dense"):
                saved += tokens * size * a.width
            if name != "qkv" and not layer.endswith("mlp/out"):
                saved += tokens * size * features
            yield layer, Kernel("products", flops, traffic, 3 * count, saved, size == 2, int8_share)
            if feeds_activation:  # which is computed twice
                yield layer, Kernel("element-wise work", 0, 7 * tokens * features * size, 3 * count)
    stream = 4 * tokens * a.width
    for layer in formats:
        if layer.endswith("norm"):  # with the residual sum: 4 passes forward and 4 back
            yield layer, Kernel("element-wise work", 0, 8 * stream, 2, stream)
        elif layer.endswith("embedding"):
            yield layer, Kernel("element-wise work", 0, 5 * stream + 8 * weights[layer], 3)
