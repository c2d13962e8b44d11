"""usage: sunformer plan [--config=FILE_OR_PRESET] [--config.GROUP.FIELD=VALUE] --machine=NAME
                      [--chips=N] [--memory_budget=BYTES]

Predicts a step's time, memory and traffic on one device, names the bottleneck, and recommends
fusion, tiles and the fastest mesh within the budget, which is a device's memory by default. NAME is
host, sw26010pro, tpuv4, h100 or a file. Nothing is trained.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence

from sunformer.analysis.cost import CostModel
from sunformer.analysis.machines import load_machine
from sunformer.checkpoints.workdir import to_json_text
from sunformer.cli.config_flags import split_overrides
from sunformer.cli.shared import Flags
from sunformer.config.fields import MeshConfig
from sunformer.config.files import load_config, updated
from sunformer.errors import UserError
from sunformer.jobs.config_checks import check_config
from sunformer.jobs.prepare import sketch_job
from sunformer.parallel.exchange import COLLECTIVES, default_bucket_bytes
from sunformer.parallel.mesh import local_groups

log = logging.getLogger("sunformer")


def run(arguments: Sequence[str]) -> None:
    overrides, rest = split_overrides(arguments)
    given = (
        Flags("machine")
        .text("config", default="default")
        .integer("chips")
        .number("memory_budget")
        .parse(rest)
    )
    config = load_config(given.config, overrides)
    check_config(config)
    if (given.chips or 0) > 10**7:
        raise UserError(f"--chips={given.chips} must be at most 10,000,000")
    if config.model.module:
        raise UserError("plan knows the cost of sunformer's models only; leave model.module unset")
    config, architecture = sketch_job(config)
    machine, mesh = load_machine(given.machine), config.mesh
    if given.machine == "host":  # whose devices are simulated, and share it
        machine = dataclasses.replace(machine, devices_per_chip=mesh.devices)
        if (given.chips or 1) == 1 and not config.optimizer.bucket_bytes:
            size = default_bucket_bytes(COLLECTIVES.get(config.optimizer.collective))
            config = updated(config, {"optimizer.bucket_bytes": size})
    if given.chips or not mesh.data:
        outer = mesh.chips if "mesh.chips" in config.given else None
        mesh = _on_chips(mesh, given.chips, machine.devices_per_chip, outer)
    if "mesh.data" in config.given and config.mesh.data not in (None, mesh.data):
        raise UserError(
            f"mesh.data={config.mesh.data}, but --chips={given.chips} makes it {mesh.data}; "
            "leave one of them unset"
        )
    model, devices = CostModel(config, machine, architecture), mesh.devices
    found = model.predict(mesh)
    log.info(
        "A prediction for %d devices of %s, limited by %s",
        devices,
        machine.name,
        found["bottleneck"],
    )
    if found["idle_devices"]:
        log.warning("%d devices get no example; raise train.batch_size", found["idle_devices"])
    budget = given.memory_budget or machine.memory_bytes / machine.devices_per_chip
    found["fits"] = found["memory_bytes"] <= budget
    fields = model.best_tiles()
    model = CostModel(updated(config, fields), machine, architecture)
    best = model.best_mesh(devices, budget, local_groups(mesh, 1))
    better = model.predict(best)
    fields |= {f"mesh.{name}": value for name, value in vars(best).items()}
    outcome = {name: better[name] for name in ("step_seconds", "memory_bytes")}
    outcome["fits"] = better["memory_bytes"] <= budget
    if not outcome["fits"]:
        log.warning("No mesh fits; try more chips, model.remat or train.micro_batches")
    found |= {"recommended": fields, "on_that_mesh": outcome, "assumed": machine.assumed}
    print(to_json_text(found))


def _on_chips(mesh: MeshConfig, chips: int | None, per_chip: int, outer: int | None) -> MeshConfig:
    """Fits a mesh to the chips: the data axis takes what the other axes leave.

    Its inner ring stays in a chip, if it can.
    """
    chips = chips or mesh.per_replica // math.gcd(mesh.per_replica, per_chip)
    data, left = divmod(chips * per_chip, mesh.per_replica)
    if left:
        raise UserError(
            f"the mesh's other axes take {mesh.per_replica} devices, "
            f"which must divide {chips * per_chip}"
        )
    inside = per_chip > mesh.per_replica and per_chip % mesh.per_replica == 0
    return dataclasses.replace(mesh, data=data, chips=outer or (chips if inside else 1))
