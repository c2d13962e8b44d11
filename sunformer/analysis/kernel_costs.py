"""The arithmetic, the main-memory traffic and the saved activations of one device's step."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sunformer.analysis.machines import Machine
from sunformer.data.batches import Work
from sunformer.models.architecture import Architecture
from sunformer.ops.attention import Tiling
from sunformer.ops.dtypes import dtype_of
from sunformer.precision.formats import Format
from sunformer.training.efficiency import forward_flops


class Kernel(NamedTuple):
    """Some operations of one kind, over the forward and the backward pass."""

    kind: str
    flops: float
    traffic: float  # bytes to and from main memory
    operations: float
    saved: float = 0  # bytes that wait for the backward pass
    half: bool = False  # its products are in 16 bits

    def times(self, count: float) -> "Kernel":
        work = {name: getattr(self, name) * count for name in ("flops", "traffic", "operations")}
        return self._replace(**work)

    def seconds(self, machine: Machine) -> dict[str, float]:
        """On one device, by what the time is spent waiting for."""
        rate = machine.product_half if self.half else machine.product_float32
        times = {"arithmetic": self.flops / rate, "memory": self.traffic / machine.memory_bandwidth}
        times[min(times, key=times.__getitem__)] *= 1 - machine.overlap
        shared = {
            f"{name} in {self.kind}": x * machine.devices_per_chip for name, x in times.items()
        }
        return shared | {"starting operations": self.operations * machine.operation_seconds}


def attention_kernel(
    heads: float, T: int, S: int, E: int, tiling: Tiling, size: int, causal: bool, dropout: bool
) -> Kernel:
    """For that many heads, over all examples, with operands of `size` bytes."""
    own = heads * E * size * (T + S)  # a pass over queries and keys, or over values and outputs
    if tiling.fusion == "none":
        # Float32 scores are written and read around each product (7 passes), by the softmax (5),
        # and by a pass each way for the mask (4) and for dropout (4). Hidden ones are computed too.
        scores, passes = heads * T * S, 16 + 4 * dropout
        traffic = 4 * passes * scores + 6 * own
        return Kernel("attention", 12 * E * scores, traffic, passes / 2, 8 * scores, size == 2)

    def visits(length: int, tile: int) -> float:
        """How often the other side is read in full, by a pass that owns tiles of this one."""
        tiles = -(-length // tile)
        return (tiles + 1) / 2 if causal else tiles

    forward = visits(T, tiling.query_tile) * S * 2 * size  # keys and values
    backward = visits(S, tiling.key_tile) * T * (2 * size + 8)  # q and d_out, and dq both ways
    scores = heads * T * ((S + 1) / 2 if causal else S)
    traffic = heads * E * (forward + backward) + 4 * own
    return Kernel("attention", 14 * E * scores, traffic, 2, 8 * heads * T, size == 2)


def model_kernels(
    a: Architecture,
    formats: Mapping[str, Format],
    weights: Mapping[str, int],
    work: Work,
    length: int,
    tiling: Tiling,
    loss_chunk: int,
) -> Iterator[tuple[str, Kernel]]:
    """By layer, for one micro-batch of full rows. `weights` counts each layer's parameters."""
    tokens, classes = work.tokens, len(a.labels) or a.vocab_size
    for layer, flops in forward_flops(a, work).items():
        format, name = formats[layer], layer.rpartition("/")[2]
        size = dtype_of(
            format.activation_dtype if name == "core" else format.operand_dtype
        ).itemsize
        if name == "core":
            causal = a.causal and layer.startswith("blocks") and "cross" not in layer
            shape = tokens / length * a.heads, length, length, a.head_size
            yield layer, attention_kernel(*shape, tiling, size, causal, bool(a.dropout))
            qkv = tokens * (a.heads + 2 * a.kv_heads) * a.head_size * size
            yield (
                layer,
                Kernel("element-wise work", 0, 4 * qkv, 4, qkv),
            )  # cut apart, and joined again
        elif name == "projection":
            chunks, logits = math.ceil(work.predictions / loss_chunk), work.predictions * classes
            table, held = classes * a.width, min(work.predictions, loss_chunk) * classes
            traffic = 3 * (logits + work.predictions * a.width) * size + 4 * chunks * table * 4
            yield layer, Kernel("products", 3 * flops, traffic, 3 * chunks, 4 * held, size == 2)
            yield layer, Kernel("element-wise work", 0, 8 * logits, chunks)
        else:
            # Each of the three products passes once over its two operands and its result.
            other = flops / (2 * tokens * a.width)
            traffic = 3 * (tokens * (a.width + other) + weights[layer]) * size
            saved = tokens * size * (a.width if name in ("qkv", "q", "hidden", "dense") else 0)
            saved += (
                tokens * size * (other if name != "qkv" and not layer.endswith("mlp/out") else 0)
            )
            yield layer, Kernel("products", 3 * flops, traffic, 3, saved, size == 2)
            if name in ("hidden", "gate"):  # the activation, which is computed twice
                yield layer, Kernel("element-wise work", 0, 7 * tokens * other * size, 3)
    stream = 4 * tokens * a.width
    for layer in formats:
        if layer.endswith("norm"):  # with the residual sum: 4 passes forward and 4 back
            yield layer, Kernel("element-wise work", 0, 8 * stream, 2, stream)
        elif layer.endswith("embedding"):
            yield layer, Kernel("element-wise work", 0, 5 * stream + 8 * weights[layer], 3)
