"""Hashes for cache keys and fingerprints."""

import functools
import hashlib
import json
import zlib
from pathlib import Path


def digest(value: object) -> str:
    """Returns 16 hex digits for a JSON value. Checkpoints store these, so they must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def code_version() -> str:
    """Returns a hash of all the package's source, so that a checkout's edits count too."""
    package = Path(__file__).parents[1]
    sources = sorted(x for x in package.rglob("*") if x.suffix in (".py", ".h", ".cc", ".toml"))
    return digest([zlib.crc32(path.read_bytes()) for path in sources])
