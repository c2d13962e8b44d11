"""Notices between a job's processes that need no collective, so that any thread can send one."""

import itertools

import orbax.checkpoint as ocp

_boards = itertools.count()


class NoticeBoard:
    """A set of names in the key-value store of JAX's coordinator.

    The Nth board of each process is the same one. JAX has no public name for the store's client.
    """

    def __init__(self) -> None:
        self._client = ocp.multihost.get_jax_distributed_client()
        self._folder = f"sunformer/notices/{next(_boards)}/"

    def post(self, name: str) -> None:
        self._client.key_value_set(self._folder + name, "1", allow_overwrite=True)

    def read(self) -> set[str]:
        return {key.rpartition("/")[2] for key, _ in self._client.key_value_dir_get(self._folder)}
