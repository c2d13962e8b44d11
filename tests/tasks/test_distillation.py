"""Distillation equals its formula for each kind of head, on every mesh, and knows its teacher."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import sunformer
from sunformer.config.files import load_config
from sunformer.data.tokenizers import CharTokenizer
from sunformer.jobs.prepare import prepare

TEXTS = [f"{n} is {'odd' if n % 2 else 'even'}" + "!" * (n % 3) for n in range(4)]
CLASSES = {"labels": ("odd", "unused", "even")}  # not in the order that the data would give
SEVERAL = CLASSES | {"problem_type": "multi_label_classification"}
SCORE = {"labels": ("LABEL_0",), "problem_type": "regression"}
PARITY = ["even", "odd"] * 2


@pytest.fixture
def settings(tmp_path):
    def make(student, teacher, columns=None, **changes):
        path = tmp_path / "rows.jsonl"
        columns = {"text": TEXTS} | (columns or {})
        rows = [{name: x[n] for name, x in columns.items()} for n in range(len(TEXTS))]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        named = {k.replace("__", "."): x for k, x in changes.items()}
        files = dict.fromkeys(("data.path", "data.validation_path"), str(path))
        return {"model.pretrained": student, "train.teacher": teacher} | files | named

    return make


def divergence(student, teacher):
    p, q = (special.softmax(x / 2, axis=-1) for x in (teacher, student))
    return 4 * special.rel_entr(p, q).sum(-1)


def logits_of(name):
    model = sunformer.load_model(name)
    inputs = model.tokenize(TEXTS)
    return np.asarray(model(**inputs), float), inputs


ONE_STEP = {"train__steps": 1, "precision__teacher": "float32", "train__distill_weight": 0.25}


@pytest.mark.parametrize(
    ("families", "head", "labels"),
    [
        (("bert", "gpt2"), CLASSES, PARITY),
        (("gpt2", "bert"), SEVERAL, [["even"], ["odd"], ["even", "odd"], []]),
        (("bert", "bert"), SCORE, [0.5, -1.0, 0.25, 1.5]),
    ],
    ids=["classes", "several", "score"],
)
def test_a_head_with_labels(families, head, labels, saved_model, settings, trace):
    names = [saved_model(*x, head) for x in zip(("student", "teacher"), families, strict=True)]
    (student, _), (teacher, _) = map(logits_of, names)
    if head is CLASSES:
        own = -special.log_softmax(student, axis=1)[range(4), [2, 0, 2, 0]]
        distance = divergence(student, teacher)
    elif head is SEVERAL:
        flags = np.array([[name in x for name in head["labels"]] for x in labels])
        own = np.logaddexp(0, student) - flags * student
        distance = divergence(*(np.stack([x, 0 * x], -1) for x in (student, teacher)))
    else:
        own, distance = (student[:, 0] - labels) ** 2, (student - teacher) ** 2
    loss, *_ = trace("run", settings(*names, {"label": labels}, **ONE_STEP))
    assert loss == pytest.approx(0.75 * own.mean() + 0.25 * distance.mean(), rel=1e-4)


def test_a_language_model_whose_teacher_has_a_padded_table(saved_model, settings, trace):
    names = saved_model("student"), saved_model("teacher", "gpt2", width=24, vocab_size=264)
    (student, inputs), (teacher, _) = map(logits_of, names)
    is_real = inputs["attention_mask"] > 0
    targets = np.where(np.roll(is_real, -1, 1), np.roll(inputs["input_ids"], -1, 1), 258)
    targets[:, -1] = 258
    own = -np.take_along_axis(special.log_softmax(student, axis=2), targets[..., None], 2)[..., 0]
    want = (0.75 * own + 0.25 * divergence(student, teacher[..., :260]))[is_real].mean()
    loss, *_ = trace("run", settings(*names, **ONE_STEP, kernels__loss_chunk=16))
    assert loss == pytest.approx(want, rel=1e-4)


@pytest.mark.slow
def test_embeddings_of_another_width_and_pooling(saved_model, settings, trace):
    student = saved_model("student", "bert", {"pooling": "mean"})
    teacher = saved_model("teacher", "llama", width=24)  # which is read at its last token
    positives = ["a", "b b", "a", "c c c"]
    run = settings(student, teacher, {"positive": positives}, **ONE_STEP, task="embedding")
    run |= {"data.pair_column": "positive", "train.distill_weight": 1}

    texts = np.array(TEXTS + positives)
    vectors = [sunformer.embed(name, texts.tolist()) for name in (student, teacher)]
    units = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in vectors]
    each = [
        divergence(*(20 * x[texts != text] @ x[n] for x in units)) for n, text in enumerate(texts)
    ]
    want = trace("one", run)
    assert want[0] == pytest.approx(np.mean(each), rel=1e-3)
    mesh = {"mesh.data": 2, "train.micro_batches": 2}
    np.testing.assert_allclose(trace("mesh", run | mesh), want, rtol=1e-4)
    with pytest.raises(sunformer.UserError, match="other prompts"):
        trace("prompted", run | {"data.query_prompt": "q: "})


def test_the_teacher_is_narrow_and_no_array_has_all_the_logits(saved_model, settings):
    names = saved_model("student"), saved_model("teacher", width=24)
    job = prepare(load_config("finetune", settings(*names, kernels__loss_chunk=8)))
    trainer = job.trainer()
    state = trainer.state_shapes()
    assert state.frozen_models["teacher"]["blocks"][0]["mlp"]["out"]["kernel"].dtype == "bfloat16"
    program = str(trainer.step.trace(state, *trainer.inputs(job.dataset.train, 0)).jaxpr)
    shapes = re.findall(r"\[([\d,]+),260\]", program)
    positions = {np.prod(list(map(int, shape.split(",")))) for shape in shapes}
    assert 8 in positions
    assert max(positions) <= 24 < job.dataset.train.rows * job.dataset.train.length  # 24: a table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "student", "mesh"),
    [
        ("gpt2", {"model__experts": 2}, {"mesh.expert": 2, "mesh.sequence": 2, "mesh.tensor": 2}),
        pytest.param(
            "bert",
            {},
            {"mesh.data": 2, "mesh.fsdp": True, "mesh.sequence": 2},
            marks=pytest.mark.full,
        ),
        pytest.param(
            "t5",
            {"precision__loss_scale": "layer"},
            {"mesh.tensor": 2, "train.micro_batches": 2},
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_mesh_gives_one_devices_steps(family, student, mesh, saved_model, settings, trace):
    teacher = saved_model("teacher", family, width=24)
    shape = {"model__family": family, "model__layers": 1, "model__width": 16, "model__heads": 2}
    run = settings(None, teacher, **shape, **student, train__steps=2, kernels__loss_chunk=8)
    np.testing.assert_allclose(trace("mesh", run | mesh), trace("one", run), rtol=2e-4)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_only_with_its_teacher(saved_model, settings, trace, tmp_path):
    student, teacher = saved_model("student", "bert"), saved_model("teacher", "bert", CLASSES)
    run = settings(student, teacher, {"label": PARITY}, model__dropout=0.1)
    want = trace("whole", run)
    trace("halves", run | {"train.steps": 1})

    edited = Path(shutil.copytree(teacher, tmp_path / "edited"), "config.json")
    edited.write_text(json.dumps(json.loads(edited.read_text()) | {"hidden_act": "relu"}))
    for change, cause in (
        ({"train.teacher": saved_model("other", "bert", CLASSES)}, "frozen model computed"),
        ({"train.teacher": str(edited.parent)}, "frozen model's config"),
        ({"train.teacher": None}, "train.teacher"),
        ({"train.distill_temperature": 1}, "distill_temperature"),
    ):
        with pytest.raises(sunformer.UserError, match=cause):
            trace("halves", run | change)
    moved = str(shutil.move(teacher, tmp_path / "moved"))
    assert trace("halves", run | {"train.teacher": moved}) == want[2:]

    shutil.rmtree(moved)
    found = sunformer.evaluate(tmp_path / "halves", run["data.path"])
    assert found["loss"] == pytest.approx(want[-1], rel=1e-4)


@pytest.mark.full
def test_a_teacher_of_pairs_gets_the_token_types_that_its_student_lacks(
    saved_model, settings, trace
):
    student = saved_model("student", "distilbert", CLASSES)
    teacher = saved_model("teacher", "bert", CLASSES)
    columns = {"label": PARITY, "second": TEXTS[::-1]}
    run = settings(student, teacher, columns, data__pair_column="second", **ONE_STEP)

    def logits(name):
        sunformer.predict(name, run["data.path"], Path(name, "out.jsonl"), pair_column="second")
        rows = map(json.loads, Path(name, "out.jsonl").read_text().splitlines())
        return np.log([list(row["probabilities"].values()) for row in rows])

    want = divergence(logits(student), logits(teacher)).mean()
    assert trace("run", run | {"train.distill_weight": 1})[0] == pytest.approx(want, rel=1e-3)


@pytest.mark.parametrize(
    ("teacher", "columns", "cause"),
    [
        ({"tokenizer": CharTokenizer("abc", True)}, {}, "another vocabulary, of 7 tokens"),
        ({"head": {"labels": ("odd", "pair")}}, {"label": PARITY}, "other labels.*'even'"),
        ({}, {"label": PARITY}, "masked_token, and this run classification; fine-tune it"),
        ({"head": CLASSES}, {}, "give the data labels"),
        ({"family": "gpt2"}, {}, "next_token, and this run masked_token"),
        ({"seq_len": 32}, {}, "at most 32 tokens"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, columns, cause, saved_model, settings):
    names = saved_model("student", "bert"), saved_model("teacher", **{"family": "bert"} | teacher)
    with pytest.raises(sunformer.UserError, match=cause):
        prepare(load_config("finetune", settings(*names, columns)))


@pytest.mark.parametrize(
    ("usage", "cause"),
    [({"template": "Q: {text}"}, "set data.template='Q: {text}'"), ({"pair_column": "b"}, "pairs")],
)
def test_the_student_reads_what_its_teacher_did(usage, cause, saved_model, settings):
    names = saved_model("student", "bert"), saved_model("teacher", "bert", CLASSES)
    path = Path(names[1], "sunformer.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | usage))
    with pytest.raises(sunformer.UserError, match=cause):
        prepare(load_config("finetune", settings(*names, {"label": PARITY})))
