"""The energy of a cluster of copper and silver, learnt from ASE's EMT. Forces are its gradient.

The model sees only kinds and distances, so turning the cluster or reordering it changes nothing.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.md.langevin import Langevin
from ase.md.verlet import VelocityVerlet
from flax import nnx

import sunformer
from experiments.applications.parts import Arrays, Batch, Encoder, fit
from experiments.findings import Finding

ELEMENTS, CENTRES = np.array([29, 47]), np.linspace(1.8, 6, 16)  # Å, of the bumps over distance
KELVIN, STEP = 500, 5 * units.fs


class Energy(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = Encoder(len(ELEMENTS) * (1 + len(CENTRES)), 32, 2, 1, rngs)
        self.attraction = nnx.Param(jnp.zeros((len(CENTRES), 2)))  # of each head, by distance

    def __call__(self, numbers: jax.Array, positions: jax.Array) -> jax.Array:
        kinds, count = 1.0 * (numbers[..., None] == ELEMENTS[None, None]), numbers.shape[1]
        squares = jnp.square(positions[:, :, None] - positions[:, None]).sum(-1)
        distances = jnp.sqrt(squares + 1e4 * jnp.eye(count)[None])  # none to itself
        bumps = jnp.exp(-jnp.square((distances[..., None] - CENTRES[None, None, None]) / 0.4))
        around = jnp.einsum("BTSC,BSK->BTKC", bumps, kinds).reshape(*numbers.shape, -1)
        bias = jnp.einsum("BTSC,CH->BHTS", bumps, self.attraction[...])
        return count * self.encoder(jnp.concatenate([kinds, around / 4], -1), bias)[:, 0]


def with_forces(model: Energy, numbers: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
    energies, pull_back = jax.vjp(functools.partial(model, numbers), positions)
    return energies, *pull_back(-jnp.ones_like(energies))


def objective(model: Energy, batch: Batch, _: sunformer.LossContext) -> sunformer.Loss:
    energies, forces = with_forces(model, batch["numbers"], batch["positions"])
    errors = jnp.square(forces - batch["forces"]).mean((1, 2))
    return sunformer.Loss((errors + 0.01 * (energies - batch["energy"]) ** 2).sum(), len(errors))


class Learnt(Calculator):
    implemented_properties = ["energy", "forces"]  # noqa: RUF012

    def __init__(self, model: Energy) -> None:
        super().__init__()
        self._run = jax.jit(functools.partial(with_forces, model))

    def calculate(self, atoms: Atoms, *_: object) -> None:  # type: ignore[override]
        super().calculate(atoms)
        energies, forces = self._run(atoms.numbers[None], atoms.positions[None])
        self.results = {"energy": np.asarray(energies).item(), "forces": np.array(forces, float)[0]}


def cluster(calculator: Calculator, rng: np.random.Generator) -> Atoms:
    atoms = Icosahedron("Cu", 2, latticeconstant=3.7)
    atoms.numbers, atoms.calc = rng.permutation(ELEMENTS.repeat([8, 5])), calculator
    return atoms


def heated(atoms: Atoms, kelvin: float, rng: np.random.Generator) -> Langevin:
    return Langevin(
        atoms, STEP, temperature_K=kelvin, friction=0.02 / units.fs, fixcm=False, rng=rng
    )


def trajectories(count: int, frames: int, rng: np.random.Generator) -> Arrays:
    """Each has its own order of elements, and is up to twice as hot as the model's own will be."""
    found = []
    for kelvin in np.linspace(2 * KELVIN, KELVIN, count):
        dynamics = heated(atoms := cluster(EMT(), rng), kelvin, rng)
        for _ in range(frames):
            dynamics.run(4)
            own = atoms.numbers, atoms.positions, atoms.get_potential_energy(), atoms.get_forces()
            found.append(list(map(np.array, own)))
    columns = map(np.stack, zip(*found, strict=True))
    return dict(zip(("numbers", "positions", "energy", "forces"), columns, strict=True))


def watch(
    dynamics: Langevin | VelocityVerlet, steps: float, read: Callable[[], float]
) -> np.ndarray:
    return np.array([read() for _ in dynamics.irun(round(steps))])


def run(workdir: Path, share: float) -> Finding:
    rng, model = np.random.default_rng(0), Energy(nnx.Rngs(0))
    data, unseen = (trajectories(count, max(round(100 * share), 2), rng) for count in (20, 3))
    fit(model, objective, data, workdir, steps=4000 * share, batch=16)
    forces = jax.jit(with_forces)(
        model, *(jnp.asarray(unseen[x]) for x in ("numbers", "positions"))
    )[1]
    error = np.sqrt(np.square(forces - unseen["forces"]).mean()) / unseen["forces"].std()

    (thermostat := heated(atoms := cluster(Learnt(model), rng), KELVIN, rng)).run(
        round(500 * share)
    )
    kelvins = watch(thermostat, 10_000 * share, atoms.get_temperature)
    energies = watch(VelocityVerlet(atoms, STEP), 2000 * share, atoms.get_total_energy)
    changes = 1e3 * (energies - energies[0]) / len(atoms)

    row = {
        "force error over spread": f"{error:.1%}",
        f"mean K, set to {KELVIN}": f"{kelvins.mean():.0f}",
    }
    row |= {"most change of energy, meV an atom": f"{abs(changes).max():.2f}"}
    finding = Finding("A force field", parts={"Unseen trajectories": [row]}, results=row)
    left, middle, right = finding.plot("Forces, and dynamics by step", 3)
    left.plot(unseen["forces"].ravel(), forces.ravel(), ",")
    middle.plot(kelvins, linewidth=0.3)
    right.plot(changes)
    left.set_title("Learnt against EMT, in eV/Å")
    middle.set_title("K, with a thermostat")
    right.set_title("meV an atom, without one")
    return finding
