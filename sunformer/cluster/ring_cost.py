"""The alpha-beta cost model of ring collectives, for rank placement and for `sunformer plan`."""

from typing import NamedTuple, TypeVar

import numpy as np

Number = TypeVar("Number", float, np.ndarray)  # for one link, or for a matrix of them


class Traffic(NamedTuple):
    """What one device sends: its bytes in all, and the messages that carry them."""

    sent_bytes: float
    hops: int

    def seconds(self, latency: Number, bandwidth: Number) -> Number:
        """Returns hops * alpha + bytes * beta, where alpha is `latency` and beta 1 / bandwidth."""
        return self.hops * latency + self.sent_bytes / bandwidth


def ring_traffic(devices: int, total_bytes: float, collectives: int, inner: int = 1) -> Traffic:
    """Returns one device's traffic in reduce-scatters and all-gathers round a ring of `devices`.

    `total_bytes` is the size of the whole arrays, summed over the `collectives`. An all-reduce is
    two. A hierarchical ring's outer level carries only the shard left by a ring of `inner` devices.
    """
    return Traffic((devices - 1) * total_bytes / (devices * inner), collectives * (devices - 1))
