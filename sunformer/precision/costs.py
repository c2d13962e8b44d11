"""What a matmul costs in each format, from a table by instruction set. No clock is read.

So a busy machine chooses the same formats, and gets the same losses, as an idle one.
"""

from sunformer.ops import cuda, int8, native
from sunformer.precision.error_observers import Shape

LEAST_SPEEDUP = 1.2  # of the matmuls, for a format in 8 bits to be chosen by itself
# The speed of large int8 and bfloat16 matmuls on our kernels, over float32's.
SPEEDS = {
    "amx": (4.5, 2.5),
    "avx512_bf16": (3.3, 1.3),
    "avx512_vnni": (3.3, 0.95),
    "avx512": (1.25, 0.95),
    "avx2_vnni": (3.3, 0.95),
    "avx2": (1.75, 0.95),
    "arm_dot": (3.0, 0.95),
    "baseline": (0.9, 0.95),
}
_ON_XLA, _ON_A_GPU = (0.5, 0.9), (1.0, 2.0)  # where nothing speaks for int8
# What an operand's element costs to round and to pack, in float32 multiply-adds.
_PACKING = {"float32": 10, "bfloat16": 10, "int8": 20, "int8_hadamard": 30}


def speed(format: str) -> float:
    """Returns the speed of a large matmul in that format on this device, over float32's."""
    if native.is_in_use():
        of_int8, of_bfloat16 = SPEEDS[native.instruction_set()]
    else:
        of_int8, of_bfloat16 = _ON_A_GPU if cuda.gpu() else _ON_XLA
    if format in int8.FORMATS:
        return of_int8
    return of_bfloat16 if format == "bfloat16" else 1.0


def cost(shape: Shape, matmul: str, format: str) -> float:
    """Returns the time of one of a layer's three matmuls, in float32 multiply-adds."""
    rows, inputs, outputs, _ = shape
    x, kernel, dy = rows * inputs, inputs * outputs, rows * outputs
    packed = {"forward": x + kernel, "input_gradient": dy + kernel, "weight_gradient": x + dy}
    return rows * inputs * outputs / speed(format) + _PACKING[format] * packed[matmul]
