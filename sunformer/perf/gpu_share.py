"""Keeps JAX's memory pool inside the share of a GPU that a scheduler gave this process."""

import math
import os

from sunformer.errors import UserError

WORKER_SHARE = "SUNFORMER_GPU_SHARE"  # a sweep's run has this part of what the scheduler gave
_PORTION, _OLD_PORTION = "GPU_PORTION", "RUNAI_NUM_OF_GPUS"  # as KAI and Run:ai set them
_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
# Run:ai's platform and HAMi enforce a pod's share, and show it as all the memory that there is.
_ENFORCERS = ("RUNAI_PROJECT", "CUDA_DEVICE_MEMORY_LIMIT")
_POOL = 0.75  # as JAX takes of a whole GPU. CUDA's context and libraries need the rest


def follow_gpu_share() -> None:
    """Limits JAX's pool to this process's share of a GPU, if any. Call it before JAX starts.

    A memory fraction that is set already stays, if it fits in the share.
    """
    of_the_pod = _number(_OLD_PORTION)
    share = _number(_PORTION) or of_the_pod
    is_enforced = share == of_the_pod and any(map(os.environ.get, _ENFORCERS))
    if not share or share > 1 or is_enforced:
        share = 1
    share *= _number(WORKER_SHARE) or 1
    if share >= 1:
        return
    given = _number(_FRACTION) or _number(_OLD_FRACTION)
    if not given or given > share:
        os.environ.pop(_OLD_FRACTION, None)  # JAX refuses the two together
        os.environ[_FRACTION] = f"{_POOL * share:.6g}"


def _number(name: str) -> float:
    """Returns a variable's value, or 0 if it is not set."""
    text = os.environ.get(name) or "0"
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise UserError(f"{name} must be a share of a GPU, such as 0.5, got {text!r}")
    return value
