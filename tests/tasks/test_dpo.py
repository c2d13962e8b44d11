"""DPO equals its formula on separate sequences, on every mesh, and reads preferences as saved."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow
import pytest
from flax import nnx
from pyarrow import parquet

import sunformer
from sunformer.batch import row_keys
from sunformer.config.files import load_config
from sunformer.jobs.prepare import prepare
from sunformer.tasks.base import LossContext
from sunformer.tasks.dpo import DPO

PAIRS = [
    {"prompt": f"{n} is" + "," * (n % 3), "chosen": " no" * (n % 4) + " even", "rejected": " nod"}
    for n in range(12)
]


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def settings(tmp_path):
    def make(model, rows=PAIRS, **changes):
        path = tmp_path / "pairs.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        named = {k.replace("__", "."): x for k, x in changes.items()}
        files = dict.fromkeys(("data.path", "data.validation_path"), str(path))
        return {"model.pretrained": model} | files | named

    return make


def job_of(settings):
    return prepare(load_config("finetune", settings))


def described(job):
    split = job.dataset.train
    examples = map(split._example, range(len(split.starts)))
    return sorted(DPO().describe(x, job.dataset.tokenizer) for x in examples)


@pytest.mark.parametrize(
    "model",
    [{"family": "gpt2"}, {"family": "bloom"}, {"family": "mistral", "window": 5}],
    ids=["learned", "alibi", "rotary with a window"],
)
def test_a_shared_prefix_gives_the_loss_and_gradients_of_separate_sequences(
    model, saved_model, settings
):
    names = [saved_model(name, layers=2, **model) for name in ("policy", "reference")]
    policy, reference = (x.with_weights(x.weights) for x in map(sunformer.load_model, names))
    split = job_of(settings(names[0], train__batch_size=12)).dataset.train
    (batch,) = jax.device_put(list(split.eval_batches(split.row_count)))
    assert batch.packing.segments.max() > 1
    graph, weights = nnx.split(policy)

    def shared(weights):
        context = LossContext(True, row_keys(batch), {}, {"reference": reference})
        loss = DPO(0.3, "reference").loss(nnx.merge(graph, weights), batch, context)
        return loss.total / loss.weight

    tokens, is_answer = np.zeros((2, 24, 32), int)
    for n, (pair, side) in enumerate((x, side) for x in PAIRS for side in DPO.columns):
        whole = [257, *(pair["prompt"] + pair[side]).encode(), 258]
        tokens[n, : len(whole)] = whole
        is_answer[n, 1 + len(pair["prompt"]) : len(whole)] = 1

    def log_prob(model):
        each = jax.nn.log_softmax(model(jnp.asarray(tokens[:, :-1])))
        return (jnp.take_along_axis(each, tokens[:, 1:, None], 2)[..., 0] * is_answer[:, 1:]).sum(1)

    def separate(weights):
        rewards = 0.3 * (log_prob(nnx.merge(graph, weights)) - log_prob(reference))
        return -jax.nn.log_sigmoid(rewards[::2] - rewards[1::2]).mean()

    got, want = (jax.jit(jax.value_and_grad(x))(weights) for x in (shared, separate))
    assert abs(want[0] - math.log(2)) > 0.005
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=2e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # TRL's and its dependencies'
def test_the_loss_and_gradients_are_trls(saved_model, settings, tmp_path):
    pytest.importorskip("trl", reason="needs the extra `peers`")
    from experiments.finetuning.preferences import differences

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{k: [turn(roles[k], x)] for k, x in pair.items()} for pair in PAIRS]
    base = saved_model("base")
    for rows in (PAIRS, chats):
        found = differences(base, settings(base, rows)["data.path"], tmp_path)
        assert abs(found["theirs"] - math.log(2)) > 1e-3
        assert found["ours"] == pytest.approx(found["theirs"], rel=1e-5)
        assert found["gradients"] < 1e-3


@pytest.mark.slow
def test_lora_needs_no_second_model_and_resumes_exactly(saved_model, settings, trace, tmp_path):
    base = saved_model("base")
    lora = settings(base, model__lora_rank=2, optimizer__learning_rate=1.0)
    assert not job_of(lora).trainer().state_shapes().frozen_models
    want = trace("whole", lora)
    assert want[0] == pytest.approx(math.log(2))
    assert want[-1] < 0.68
    np.testing.assert_allclose(trace("copy", lora | {"train.dpo_reference": base}), want, rtol=1e-5)

    trace("halves", lora | {"train.steps": 1})
    with pytest.raises(sunformer.UserError, match="dpo_beta"):
        trace("halves", lora | {"train.dpo_beta": 0.5})
    assert trace("halves", lora) == want[2:]

    # An adapter that goes on training is its own reference, and not its base.
    again = trace("again", settings(str(tmp_path / "whole"), train__steps=1))
    assert again[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.slow
def test_every_mesh_gives_one_devices_steps(saved_model, settings, trace):
    full = settings(saved_model("base", "mistral", window=5), train__batch_size=12)
    want = trace("one", full)
    assert want[0] == pytest.approx(math.log(2))
    mesh = {"mesh.tensor": 2, "mesh.sequence": 2, "mesh.data": 2, "mesh.fsdp": True}
    got = trace("mesh", full | mesh | {"train.micro_batches": 2, "kernels.loss_chunk": 8})
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_each_layout_of_a_chat_gives_the_same_example(saved_model, settings, tmp_path):
    base = saved_model("base")
    asked, good, bad = turn("user", "Hi"), turn("assistant", "Hello"), turn("assistant", "Hey")
    whole = {"chosen": [asked, good], "rejected": [asked, bad]}
    want = ["u:Hi</s>a:He⟦llo</s> (chosen)⟧⟦y</s> (rejected)⟧"]
    for row in (
        {"prompt": [asked], "chosen": [good], "rejected": [bad]},
        {"Rejected": "Hey", "Chosen": "Hello", "Prompt": [asked]},
        {"prompt": "Hi", **whole, "messages": [asked, good], "score_chosen": 8},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": good, "rejected": bad},
    ):
        assert described(job_of(settings(base, [row]))) == want
    assert described(job_of(settings(base, [whole], data__text_column="chosen"))) == want

    path = tmp_path / "pairs.parquet"
    parquet.write_table(pyarrow.Table.from_pylist([{"prompt": "Hi", **whole}]), path)
    files = {"data__path": str(path), "data__validation_path": str(path)}
    assert described(job_of(settings(base, **files))) == want


def test_long_pairs_are_cut_and_useless_ones_passed_over(saved_model, settings):
    rows = [
        {"prompt": "0123456789", "chosen": "a", "rejected": "b"},
        {"prompt": "0123456789", "chosen": "abcdefghij", "rejected": "z"},
        {"prompt": "echo", "chosen": "x", "rejected": "echo"},
        {"prompt": "same", "chosen": "x", "rejected": "x"},
        {"prompt": "empty", "chosen": "x", "rejected": None},
    ]
    assert described(job_of(settings(saved_model("base"), rows, model__seq_len=9))) == [
        "<s>3456789⟦a</s> (chosen)⟧⟦b</s> (rejected)⟧",
        "<s>6789⟦abcde (chosen)⟧⟦z</s> (rejected)⟧",
        "<s>echo⟦x</s> (chosen)⟧⟦echo</s> (rejected)⟧",
    ]


CHATS = [[turn("user", x), turn("assistant", x)] for x in "ab"]


@pytest.mark.parametrize(
    ("family", "row", "changes", "cause"),
    [
        ("bert", {}, {"task": "dpo"}, "cannot do task=dpo"),
        ("bert", {}, {}, "preferences"),
        ("gpt2", {"completion": "x"}, {}, "preferences"),
        ("gpt2", {"system": "Be brief"}, {}, "'system', which the model would not see"),
        (
            "gpt2",
            {"chosen": CHATS[0], "rejected": CHATS[0]},
            {},
            "line 1.*lacks some of the prompt",
        ),
        (
            "gpt2",
            {"prompt": "a", "chosen": CHATS[0] * 2, "rejected": CHATS[0] + CHATS[1]},
            {},
            "line 1.*only in the last turn",
        ),
        ("gpt2", {"chosen": CHATS[0][:1]}, {}, "end with the assistant's turn"),
        ("gpt2", {"chosen": str(CHATS[0])}, {}, "a chat inside a string"),
        ("gpt2", {"prompt": None}, {"data__text_column": "chosen"}, "in a column 'prompt'"),
        ("gpt2", {}, {"model__pretrained": None, "model__layers": 1}, "set model.pretrained"),
        ("gpt2", {}, {"data__target_column": "chosen", "train__dpo_beta": 1}, "has no effect"),
    ],
)
def test_a_mistake_is_named(family, row, changes, cause, saved_model, settings):
    with pytest.raises(sunformer.UserError, match=cause):
        job_of(settings(saved_model("base", family), [PAIRS[0] | row], **changes))
