"""From a stack of thin films to its reflectance, learnt from `tmm`, and back by the gradient."""

import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sunformer
from experiments.applications.parts import Batch, Encoder, fit
from experiments.findings import Finding
from experiments.processes import workers
from third_party.solvers import reflectance

INDICES = (2.35, 1.46, 2.35, 1.46, 2.35)  # titania and silica
THINNEST, THICKEST = 40, 120  # nm
WAVELENGTHS = np.linspace(400, 800, 24)


def nanometres(shares: np.ndarray) -> np.ndarray:
    """The model has each thickness from -1 to 1."""
    return THINNEST + (shares + 1) / 2 * (THICKEST - THINNEST)


def solve(shares: np.ndarray) -> tuple[np.ndarray, float]:
    """The spectra, and the seconds that they took on every core. `tmm` takes no batch."""
    cores = len(os.sched_getaffinity(0))
    with workers(cores) as pool:
        for part in (shares[:cores], shares):  # the first starts the processes
            began = time.perf_counter()
            pieces = np.array_split(nanometres(part), cores)
            found = list(pool.map(reflectance, pieces, [INDICES] * cores, [WAVELENGTHS] * cores))
    return np.concatenate(found, dtype=np.float32), time.perf_counter() - began


@jax.jit
def spectra(model: Encoder, shares: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(model(shares[..., None] * jnp.eye(len(INDICES))[None]))


def objective(model: Encoder, batch: Batch, _: sunformer.LossContext) -> sunformer.Loss:
    errors = jnp.linalg.norm(spectra(model, batch["shares"]) - batch["spectra"], axis=1)
    return sunformer.Loss(errors.sum(), len(errors))


@jax.jit
def design(model: Encoder, wanted: jax.Array, starts: jax.Array) -> jax.Array:
    """The stack whose spectrum is nearest, by descent from each start."""

    def misses(shares: jax.Array) -> jax.Array:
        return jnp.square(spectra(model, shares) - wanted[None]).sum(1)

    def step(_: int, state: tuple[jax.Array, optax.OptState]) -> tuple[jax.Array, optax.OptState]:
        change, moments = adam.update(jax.grad(lambda x: misses(x).sum())(state[0]), state[1])
        return jnp.clip(state[0] + change, -1, 1), moments

    adam = optax.adam(0.03)
    ends, _ = jax.lax.fori_loop(0, 200, step, (starts, adam.init(starts)))
    return ends[misses(ends).argmin()]


def run(workdir: Path, share: float) -> Finding:
    rng, held_out = np.random.default_rng(0), round(500 * share)
    shares = rng.uniform(-1, 1, (13 * held_out, len(INDICES))).astype(np.float32)
    solved, solver_seconds = solve(shares)
    model = Encoder(len(INDICES), 64, 3, len(WAVELENGTHS), nnx.Rngs(0), places=len(INDICES))
    data = {"shares": shares[held_out:], "spectra": solved[held_out:]}
    fit(model, objective, data, workdir, steps=8000 * share, batch=64)

    for _ in range(2):  # the first compiles
        began, found = time.perf_counter(), np.asarray(spectra(model, jnp.asarray(shares)))
    speed = solver_seconds / (time.perf_counter() - began)
    errors = (np.linalg.norm(found - solved, axis=1) / np.linalg.norm(solved, axis=1))[:held_out]
    stack = np.asarray(design(model, jnp.asarray(solved[0]), jnp.asarray(shares[-32:])))
    (built,) = reflectance(nanometres(stack[None]), INDICES, WAVELENGTHS)
    miss = np.linalg.norm(built - solved[0]) / np.linalg.norm(solved[0])

    row = {"mean error": f"{errors.mean():.2%}", "worst": f"{errors.max():.2%}"}
    row |= {"speed over the solver": f"{speed:,.0f}×", "a design's error": f"{miss:.2%}"}
    finding = Finding("A surrogate for thin films", parts={"Unseen stacks": [row]}, results=row)
    left, right = finding.plot("Reflectance by wavelength in nm; the solver's is the line", 2)
    left.plot(WAVELENGTHS, solved[:4].T, "-", WAVELENGTHS, found[:4].T, "k.")
    right.plot(WAVELENGTHS, built, "-", WAVELENGTHS, solved[0], "k.")
    left.set_title("The surrogate on unseen stacks")
    right.set_title("A design, and what was asked of it")
    return finding
