import dataclasses

import numpy as np
import pytest

from experiments.ablations import cost
from sunformer.analysis.cost import CostModel
from sunformer.analysis.kernel_costs import attention_kernel
from sunformer.analysis.machines import PRESETS, load_machine
from sunformer.cluster.links import Links
from sunformer.cluster.planning import plan
from sunformer.config.fields import MeshConfig
from sunformer.config.files import load_config
from sunformer.data.batches import Work
from sunformer.errors import UserError
from sunformer.ops.attention import Tiling
from sunformer.training.efficiency import forward_flops

SUNWAY = load_machine("sw26010pro")


def model(machine=SUNWAY, **changes):
    settings = {k.replace("__", "."): x for k, x in changes.items()}
    return CostModel(load_config("gpt_1b", {"model.layers": 2} | settings), machine)


@pytest.mark.parametrize("mesh", cost.MESHES)
def test_bytes_hops_and_state_equal_the_compiled_programs(mesh):
    for name, (predicted, compiled) in cost.counted(cost.MESHES[mesh]).items():
        assert predicted == compiled > 0, name


def test_with_only_arithmetic_to_wait_for_mfu_is_the_products_share_of_the_peak():
    free = dataclasses.replace(SUNWAY, memory_bandwidth=1e30, operation_seconds=0)
    found = model(free, boost="O1").predict(MeshConfig(1))
    assert found["mfu"] == pytest.approx(6.3 / 14, rel=0.01)  # less the recomputed scores
    assert found["bottleneck"] == "arithmetic in products"


def test_memory_per_parameter_has_float32_gradients():
    memory = model(boost="O1").predict(MeshConfig(8))["memory"]
    assert memory["gradients"] == memory["weights"]
    assert memory["optimizer_state"] == pytest.approx(memory["weights"] * 2 / 8, rel=1e-4)
    in_float16 = model().predict(MeshConfig(8))["memory"]
    assert in_float16["gradients"] == memory["gradients"]


def test_two_levels_send_the_same_in_fewer_hops_and_win_at_scale():
    cost_model = model()
    one, two = (cost_model.ring(MeshConfig(6144, chips)) for chips in (1, 1024))
    assert (one.sent_bytes, one.hops / two.hops) == (two.sent_bytes, 6143 / (1023 + 5))
    assert cost_model.ring(MeshConfig(6144), best=True).seconds < two.seconds < one.seconds


@pytest.mark.parametrize("outer", [1, 2])
def test_rank_placement_and_the_cost_model_agree_on_a_ring(outer):
    machine = dataclasses.replace(SUNWAY, devices_per_chip=4, hop_seconds=0)
    cost_model, mesh = model(machine, boost="O1"), MeshConfig(4, outer)
    gradients = cost_model.predict(mesh)["memory"]["gradients"]
    links = Links(np.zeros((4, 4)), np.full((4, 4), machine.chip_link))
    placed = plan(links, (outer, 4 // outer), gradients, one_way=True)
    assert cost_model.ring(mesh).seconds == pytest.approx(placed.seconds, rel=1e-3)


def test_a_gated_mlp_costs_half_as_much_again_as_an_ungated_one():
    def mlp_flops(gated):
        a = dataclasses.replace(model().a, gated=gated)
        return sum(x for k, x in forward_flops(a, Work(8, 36, 8)).items() if "/mlp/" in k)

    assert mlp_flops(True) == 1.5 * mlp_flops(False)


def test_swattentions_rule_gives_its_published_tiles():
    assert cost.swattention_tiles(128, 256 << 10) == {"forward": (32, 128), "backward": (16, 64)}


def test_overlap_hides_the_ring_only_as_far_as_there_is_compute():
    def ring_seconds(link, overlap, vocab_size=256):
        machine = dataclasses.replace(SUNWAY, chip_link=link, hop_seconds=0)
        found = model(machine, optimizer__overlap=overlap, model__vocab_size=vocab_size)
        return found.predict(MeshConfig(2))["seconds"]["ring bandwidth"]

    # Nothing hides the embedding, which is gathered first and reduced last. Here it is half.
    assert ring_seconds(1e11, True, 50_000) > 0.45 * ring_seconds(1e11, False, 50_000)
    assert ring_seconds(1e11, True) < 0.1 * ring_seconds(1e11, False)
    assert ring_seconds(1e3, True) == pytest.approx(ring_seconds(1e3, False), rel=0.01)


def test_local_steps_hide_their_few_bytes_until_the_link_is_too_slow():
    def predicted(link, **changes):
        machine = dataclasses.replace(SUNWAY, chip_link=link, hop_seconds=0)
        return model(machine, **changes).predict(MeshConfig(2))

    local, slower = (predicted(x, optimizer__local_steps=20) for x in (1e9, 1e3))
    sent = local["local_steps"]["sent_bytes"]
    assert 100 < predicted(1e9)["ring"]["sent_bytes"] / sent < 20 * 8
    assert not {"ring bandwidth", "local steps' exchange"} & local["seconds"].keys()
    assert slower["step_seconds"] == pytest.approx(sent / 1e3, rel=1e-3)


def test_int8_matmuls_have_their_own_rate():
    def seconds(rate):
        machine = dataclasses.replace(SUNWAY, product_int8=rate, overlap=0)
        found = model(machine, precision__policy="int8").predict(MeshConfig(1))
        return found["seconds"]["arithmetic in products"]

    assert seconds(1e9) == pytest.approx(2 * seconds(2e9), rel=0.01)


def test_the_suggested_mesh_fits_the_budget(command):
    flags = "--config=gpt_1b", "--machine=h100", "--chips=16", "--config.train.batch_size=128"
    flags += "--config.model.layers=6", "--config.model.remat"
    roomy = command("plan", *flags, "--memory_budget=1e12")
    budget = roomy["on_that_mesh"]["memory_bytes"] - 1
    tight = command("plan", *flags, f"--memory_budget={budget}")
    assert (roomy["fits"], tight["fits"]) == (True, False)
    assert tight["on_that_mesh"]["memory_bytes"] <= budget
    assert tight["on_that_mesh"]["step_seconds"] > roomy["on_that_mesh"]["step_seconds"]


def test_unfused_traffic_is_quadratic_and_coarse_fusions_is_linear():
    def growth(fusion):
        kernels = (
            attention_kernel(1, T, T, 64, Tiling(fusion, T, T), 4, True, False)
            for T in (8192, 4096)
        )
        return next(kernels).traffic / next(kernels).traffic

    assert (growth("none"), growth("coarse")) == pytest.approx((4, 2), rel=0.02)


@pytest.mark.parametrize("machine", [*PRESETS, "host"])
def test_the_command_labels_its_prediction_and_recommends_real_fields(command, machine):
    found = command(
        "plan", "--config=tiny", "--config.model.family=t5", f"--machine={machine}", "--chips=2"
    )
    assert found["kind"] == "prediction"
    assert found["step_seconds"] == pytest.approx(sum(found["seconds"].values()))
    assert 0 < found["mfu"] < 1 < found["memory_bytes"]
    assert load_config("tiny", found["recommended"]).mesh.devices == found["devices"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("far_link", "far_links", "figures.far_link is missing"),
        ("value = 6,", "value = 6.5,", "devices_per_chip.value must be a positive whole number"),
        ('96e9, source = "swattention"', "96e9", "memory_bytes needs a source"),
        ("format_version = 1", "format_version = 2", "needs a newer sunformer"),
    ],
)
def test_a_bad_machine_file_is_named(tmp_path, old, new, message):
    (path := tmp_path / "own.toml").write_text(PRESETS["sw26010pro"].read_text().replace(old, new))
    with pytest.raises(UserError, match=f"own.toml: .*{message}"):
        load_machine(str(path))
