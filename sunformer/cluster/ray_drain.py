"""Tells a Ray task or actor that its node is being pre-empted, for which Ray sends it no signal."""

import sys


def is_draining() -> bool:
    """Returns whether this is a process of Ray's, on a node that is being drained.

    No public call says so, except Ray Train's, which is a barrier for all its workers.
    """
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    from ray._private.state import state

    return ray.get_runtime_context().get_node_id() in state.get_draining_nodes()
