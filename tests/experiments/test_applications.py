import ast
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.spatial.transform import Rotation

import sunformer
from experiments import applications
from experiments.applications import image_text, parts
from sunformer.checkpoints.workdir import read_metrics


def test_they_use_only_public_names():
    for path in Path(applications.__file__).parent.glob("*.py"):
        text = ast.unparse(ast.parse(path.read_bytes()))
        assert "from sunformer" not in text
        assert set(re.findall(r"sunformer\.(\w+)", text)) <= set(sunformer.__all__), path


@pytest.mark.slow
def test_forces_turn_and_are_reordered_with_the_atoms():
    pytest.importorskip("ase", reason="needs the extra `peers`")
    from experiments.applications.force_field import Energy, with_forces

    rng, turn = np.random.default_rng(0), Rotation.from_rotvec([1, 2, 3]).as_matrix()
    numbers, positions, order = (
        rng.choice([29, 47], (1, 7)),
        rng.normal(0, 2, (1, 7, 3)),
        rng.permutation(7),
    )
    model, run = jax.tree.map(lambda x: x + 0.1, Energy(nnx.Rngs(0))), nnx.jit(with_forces)
    with jax.numpy_rank_promotion("allow"):  # Flax's own layers need it
        energy, forces = run(model, numbers, positions)
        moved = run(model, numbers[:, order], positions[:, order] @ turn + 5)
    np.testing.assert_allclose(moved[0], energy, rtol=1e-4)
    np.testing.assert_allclose(moved[1], forces[:, order] @ turn, atol=1e-3 * abs(forces).max())


@pytest.mark.slow
def test_negatives_cross_devices(tmp_path):
    rng, found = np.random.default_rng(0), []
    data = {
        "pictures": rng.integers(256, size=(99, 28, 28)),
        "words": rng.integers(9, size=(99, 6)),
    }
    for devices in (1, 2):
        with jax.numpy_rank_promotion("allow"):
            how = {"steps": 1, "batch": 8, "devices": devices}
            parts.fit(
                image_text.Towers(), image_text.contrastive, data, tmp_path / f"{devices}", **how
            )
        first = read_metrics(tmp_path / f"{devices}")[0]
        found.append([first["loss"], first["grad_norm"]])
    np.testing.assert_allclose(*found, rtol=1e-4)
