"""Counts the bytes that a compiled program sends, from its HLO text."""

import collections
import math
import re

_BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "f16": 2, "u16": 2, "pred": 1}
_COLLECTIVE = re.compile(
    r"= (.*?) (collective-permute|all-reduce|reduce-scatter|all-gather|all-to-all)(?:-done)?\("
)


def result_bytes(hlo: str) -> collections.Counter[str]:
    """One device's bytes in the results of each kind of collective, times its loops' trips."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def count(name: str, trips: int, totals: collections.Counter[str]) -> None:
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", found[1]):
                    size = math.prod(map(int, re.findall(r"\d+", sizes)))
                    totals[found[2]] += trips * size * _BYTES[dtype]
            loop = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callee in re.findall(r"(?:body|calls|to_apply)=(%[\w.-]+)", line):
                count(callee, trips * (int(loop[1]) if loop else 1), totals)

    totals = collections.Counter[str]()
    count(re.findall(r"^ENTRY (%\S+)", hlo, re.M)[0], 1, totals)
    return totals


def sent_bytes(hlo: str, devices: int) -> float:
    """Exact for collective-permute. XLA's own collectives are counted as if they ran on a ring."""
    share = (devices - 1) / devices
    per_byte = {"collective-permute": 1, "all-reduce": 2 * share, "reduce-scatter": devices - 1}
    return sum(size * per_byte.get(kind, share) for kind, size in result_bytes(hlo).items())
