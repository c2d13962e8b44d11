"""Machines for the cost model: from small data files, or this host as it is measured."""

import dataclasses
import math
import tomllib
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from sunformer import perf
from sunformer.config.fields import MeshConfig
from sunformer.errors import UserError
from sunformer.files import JsonObject, decode_file, take_version
from sunformer.ops.linear import linear
from sunformer.parallel.mesh import make_mesh
from sunformer.perf.machine import available_memory_bytes, fast_memory_bytes, processor_name
from sunformer.perf.timing import alternate
from sunformer.precision.policy import Policy
from sunformer.training.boost import half_format
from sunformer.training.efficiency import measure_peak

FORMAT_VERSION = 1
_CHAIN_LENGTH = 100  # tiny matmuls, to time the launch of one
PRESETS = {x.stem: x for x in sorted(Path(perf.__file__).with_name("machines").glob("*.toml"))}


@dataclasses.dataclass(frozen=True)
class Machine:
    """A chip's roofline and its links.

    Sizes and rates are a whole chip's, in bytes, FLOP/s and bytes a second, unless marked.
    """

    name: str
    half_format: str  # the preset in 16 bits that suits it, or float32
    assumed: dict[str, str]  # the figures that have no source, each with its reasoning
    devices_per_chip: int
    memory_bytes: float
    fast_memory_bytes: int  # of one core
    peak_float32: float
    peak_half: float
    product_float32: float  # what a large matmul reaches
    product_half: float
    memory_bandwidth: float
    operation_seconds: float  # to start one
    overlap: float  # the share of the shorter that is hidden, of arithmetic and memory traffic
    chip_link: float  # one device's, to another in its chip
    chips_per_group: int
    group_link: float  # to another chip in the group
    far_link: float
    hop_seconds: float
    product_int8: float | None = None  # with the rounding of its operands; default: `product_half`


_FIGURES = {x.name: int if x.type is int else float for x in dataclasses.fields(Machine)[3:]}
_OPTIONAL = {"product_int8"}


def load_machine(name: str) -> Machine:
    """Returns the machine of a preset's name or a TOML file's path, or measures `host`."""
    if name == "host":
        return measure_host()
    path = PRESETS.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"machine {name!r} is neither a file nor one of host, {', '.join(PRESETS)}")
    text = decode_file(path)
    try:
        return _from_toml(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None


def _from_toml(stored: JsonObject) -> Machine:
    take_version(stored, FORMAT_VERSION)
    tables = {name: x for name, x in stored.items() if isinstance(x, dict)}
    figures, sources = tables.get("figures", {}), tables.get("sources", {})
    if odd := sorted((figures.keys() ^ _FIGURES.keys()) - _OPTIONAL):
        raise UserError(f"figures.{odd[0]} is {'unknown' if odd[0] in figures else 'missing'}")
    if stored.get("half_format") not in ("float16", "bfloat16", "float32"):
        raise UserError("half_format must be float16, bfloat16 or float32")
    values, assumed = {}, {}
    for name, figure in figures.items():
        value = figure.get("value") if isinstance(figure, dict) else None
        if type(value) not in (int, _FIGURES[name]) or not (
            0 <= value <= 1 if name == "overlap" else 0 < value < math.inf  # type: ignore[operator]
        ):
            kind = "whole number" if _FIGURES[name] is int else "number"
            wanted = "from 0 to 1" if name == "overlap" else f"a positive {kind}"
            raise UserError(f"figures.{name}.value must be {wanted}, got {value!r}")
        if "assumed" in figure:
            assumed[name] = str(figure["assumed"])
        elif str(figure.get("source")) not in sources:
            raise UserError(f"figures.{name} needs a source from [sources], or a reason as assumed")
        values[name] = value
    if "product_int8" not in values:
        assumed["product_int8"] = "the same as product_half"
    return Machine(str(stored.get("name", "")), stored["half_format"], assumed, **values)  # type: ignore[arg-type]


def measure_host() -> Machine:
    """Measures this host by a large matmul, a pass over memory and a chain of tiny matmuls."""
    mesh = make_mesh(MeshConfig(data=1))
    half = half_format()
    on_cpu = jax.default_backend() == "cpu"
    size, floats = (1024, 1 << 25) if on_cpu else (8192, 1 << 28)

    def timed(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> Callable[[], None]:
        """Returns a call of the compiled function, which donates its buffer as a step does."""
        spec = jax.P()
        mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        run = jax.jit(mapped, donate_argnums=0)
        buffer = [run(x)]
        return lambda: buffer.append(jax.block_until_ready(run(buffer.pop())))

    def chain(x: jax.Array) -> jax.Array:
        for _ in range(_CHAIN_LENGTH):
            x = linear(x, x)
        return x

    calls = {
        x: timed(lambda x: linear(x, x), jnp.zeros((size, size), x)) for x in {"float32", half}
    }
    in_int8 = Policy("int8").linear_format("blocks/0/mlp/out")
    square = jnp.zeros((size, size))
    calls["int8"] = timed(lambda x: in_int8.linear(x, x).astype(x.dtype), square)
    calls["memory"] = timed(lambda x: x + 1, jnp.zeros(floats))
    calls["operation"] = timed(chain, jnp.zeros((32, 32)))
    timings = alternate(calls, 5, turn_seconds=0.1, settle_seconds=0)
    seconds = {name: timing.seconds for name, timing in timings.items()}

    bandwidth = 8 * floats / seconds["memory"]
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit")
    assumed = {
        **dict.fromkeys(("chips_per_group", "group_link", "far_link"), "10 Gbit/s between hosts"),
        "chip_link": "a copy in memory",
        "hop_seconds": "two threads that meet",
        "overlap": "a core waits for its own loads",
    }
    return Machine(
        name=processor_name() if on_cpu else device.device_kind,
        half_format=half,
        assumed=assumed,
        devices_per_chip=1,
        memory_bytes=memory or available_memory_bytes(),
        fast_memory_bytes=fast_memory_bytes(),
        peak_float32=measure_peak(mesh, "float32")[0],
        peak_half=measure_peak(mesh, half)[0],
        product_float32=2 * size**3 / seconds["float32"],
        product_half=2 * size**3 / seconds[half],
        memory_bandwidth=bandwidth,
        operation_seconds=seconds["operation"] / _CHAIN_LENGTH,
        overlap=0 if on_cpu else 1,
        chip_link=bandwidth / 4,
        chips_per_group=1,
        group_link=1.25e9,
        far_link=1.25e9,
        hop_seconds=50e-6,
        product_int8=2 * size**3 / seconds["int8"],
    )
