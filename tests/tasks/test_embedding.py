"""The task `embedding` and `embed`, against plain loops and against one device."""

import csv
import dataclasses
import json
import math
import shutil

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.metrics import ndcg_score

import sunformer
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.checkpoints.workdir import read_metrics
from sunformer.config.fields import ModelConfig
from sunformer.config.files import load_config
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.errors import UserError
from sunformer.jobs.export import write_folder
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import weight_shapes
from sunformer.tasks import similarity_metrics as metrics
from sunformer.tasks.embedding import SCALE, cosent_loss, in_batch_losses
from sunformer.training import snapshot

PROMPTS = (("query", "q: "), ("passage", "p: "))
TRIPLES = [(f"what is {n % 17}", f"it is {n % 11}", f"no {n % 5}" * (n % 4)) for n in range(40)]
SCORED = [(f"one {n}", f"other {n % 7}", n % 6 / 2) for n in range(40)]


def save_model(folder, family="bert", **fields):
    a = from_scratch(ModelConfig(1, 16, 2, None, 48, 260, family=family), pad=256)
    a = dataclasses.replace(a, **fields)
    rng = np.random.default_rng(0)
    weights = {k: rng.normal("gain" in k, 0.2, x).astype("f") for k, x in weight_shapes(a).items()}
    tokenizer = HubTokenizer(ByteTokenizer(True).files())
    write_folder(ModelSource("", a, lambda _: weights, tokenizer, {}, Usage(40)), "hf", folder)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        "embedder": save_model(root / "a", pooling="mean", normalizes=True, prompts=PROMPTS),
        "encoder": save_model(root / "b"),
        "decoder": save_model(root / "c", "llama"),
    }


def table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def config(model, path, **settings):
    settings = {k.replace("__", "."): x for k, x in settings.items()}
    return load_config(
        "finetune", {"model.pretrained": str(model), "data.path": str(path)} | settings
    )


def unit_vectors(*shape):
    x = np.random.default_rng(0).standard_normal(shape, "f")
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def plain_losses(ids, vector_of):
    """Each record's loss, with the negatives listed as a set."""
    for query, positive, *_ in ids:
        related = {query} | {x[1] for x in ids if x[0] == query}
        candidates = [positive, *{x for record in ids for x in record[1:]} - related]
        logits = np.array([SCALE * vector_of[query] @ vector_of[x] for x in candidates])
        yield logsumexp(logits) - logits[0]


def plain_cosent(cosines, scores):
    pairs = [(a, b) for a, s in zip(cosines, scores, strict=True) for b in cosines[scores > s]]
    return math.log1p(sum(math.exp(SCALE * (a - b)) for a, b in pairs))


@pytest.mark.parametrize("texts", [2, 4])
def test_no_repeated_text_is_a_negative(texts):
    ids = np.random.default_rng(1).integers(1, 13, (16, texts))
    ids[[3, 9]] = 0  # padding
    vectors, is_real = unit_vectors(13, 8), ids[:, 0] > 0
    got = jax.jit(in_batch_losses)(vectors[ids], ids, vectors[ids], ids)[is_real]
    np.testing.assert_allclose(got, list(plain_losses(ids[is_real], vectors)), atol=1e-4)


def test_cosent_passes_over_ties_and_padding():
    vectors, scores = unit_vectors(12, 2, 8), np.arange(12) % 4 / 2
    cosines = (vectors[:, 0] * vectors[:, 1]).sum(1)
    want = plain_cosent(cosines[:9], scores[:9])
    assert jax.jit(cosent_loss)(cosines, scores, np.arange(12) < 9) == pytest.approx(want, 1e-5)
    assert metrics.similarity_metrics(vectors[:9], scores[:9], SCALE)["loss"] == pytest.approx(want)


def test_retrieval_metrics_equal_those_of_a_sorted_list(monkeypatch):
    monkeypatch.setattr(metrics, "_COSINES_AT_ONCE", 100)
    rng = np.random.default_rng(2)
    ids = np.stack([rng.integers(1, 12, 60), *rng.integers(8, 40, (2, 60))], axis=1)
    vectors = unit_vectors(40, 4)
    each = []
    for query in set(ids[:, 0]):
        relevant = set(ids[ids[:, 0] == query, 1])
        documents = np.array(sorted(set(ids[:, 1:].ravel()) - {query} | relevant))
        cosines = vectors[documents] @ vectors[query]
        hits = np.isin(documents, list(relevant))
        ranks = np.flatnonzero(hits[np.argsort(-cosines)]) + 1
        recalls = (ranks <= 1).mean(), (ranks <= 10).mean()
        each.append([*recalls, (ranks[0] <= 10) / ranks[0], ndcg_score([hits], [cosines], k=10)])
    want = np.mean(list(plain_losses(ids, vectors))), *np.mean(each, axis=0)
    got = metrics.retrieval_metrics(vectors[ids], ids, SCALE)
    np.testing.assert_allclose(list(got.values()), want, rtol=1e-5)


def test_a_collapsed_model_finds_nothing():
    got = metrics.retrieval_metrics(np.ones((20, 2, 1)), np.arange(40).reshape(20, 2), SCALE)
    assert got["recall_at_10"] == got["ndcg_at_10"] == 0


def first_step(model, path, **settings):
    """Returns the loss of all the records as one batch, and its gradient."""
    settings |= {"train__batch_size": 40, "data__validation_path": str(path), "boost": "O1"}
    job = prepare(
        config(model, path, optimizer__name="sgd", optimizer__max_grad_norm=0.0, **settings)
    )
    trainer = job.trainer()
    state, logged = trainer.step(initial_state(job, trainer), *trainer.inputs(job.dataset.train, 0))
    arrays = snapshot.to_arrays(trainer, state)
    return float(logged["loss"]), {k: x for k, x in arrays.items() if "/trace/" in k}


@pytest.mark.parametrize(
    ("rows", "mesh"),
    [
        (TRIPLES, {"mesh__data": 2, "train__micro_batches": 3}),
        pytest.param(SCORED, {"mesh__data": 3, "train__micro_batches": 2}, marks=pytest.mark.slow),
        pytest.param(TRIPLES, {"mesh__tensor": 2, "mesh__sequence": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_step_compares_the_whole_batch_on_any_mesh(rows, mesh, models, tmp_path):
    header = "query,positive,negative" if rows is TRIPLES else "sentence1,sentence2,score"
    arguments = models["embedder"], table(tmp_path / "a.csv", header, rows)
    loss, gradient = first_step(*arguments)

    queries = ["q: " + row[0] for row in rows]
    documents = [["p: " + (x or row[1]) for x in row[1:] if isinstance(x, str)] for row in rows]
    records = [[query, *own] for query, own in zip(queries, documents, strict=True)]
    texts = sorted({text for record in records for text in record})
    vector_of = dict(zip(texts, sunformer.embed(arguments[0], texts), strict=True))
    if rows is TRIPLES:
        want = np.mean(list(plain_losses(records, vector_of)))
    else:
        cosines = np.array([vector_of[a] @ vector_of[b] for a, b in records])
        want = plain_cosent(cosines, np.array([row[2] for row in rows]))
    assert loss == pytest.approx(want, 1e-4)

    sharded_loss, sharded = first_step(*arguments, **mesh)
    assert sharded_loss == pytest.approx(loss, 1e-5)
    largest = max(abs(x).max() for x in gradient.values())
    for name, x in gradient.items():
        np.testing.assert_allclose(sharded[name], x, 0, 1e-4 * abs(x).max() + 1e-6 * largest)


PAIRS = [(f"text {n}", f"other {n}") for n in range(30)]
CLASSES = [(a, b, n % 3) for n, (a, b) in enumerate(PAIRS)]
YES_OR_NO = [(a, "yes" if n % 2 else "no") for n, (a, _) in enumerate(PAIRS)]
NAMED = {"data__text_column": "a", "data__pair_column": "b"}


@pytest.mark.parametrize(
    ("model", "header", "rows", "settings", "want"),
    [
        ("encoder", "anchor,positive", PAIRS, {}, "embedding"),
        ("decoder", "Query,Positive,negative_1", TRIPLES, {}, "embedding"),
        ("embedder", "question,answer", PAIRS, {}, "embedding"),
        ("embedder", "query,positive", YES_OR_NO, {}, "embedding"),
        ("embedder", "sentence1,sentence2,score", SCORED, {}, "embedding"),
        ("encoder", "a,b", PAIRS, NAMED, "embedding"),
        ("encoder", "english,german", PAIRS, {"task": "embedding"}, "embedding"),
        ("embedder", "text,category", YES_OR_NO, {}, "classification"),
        ("embedder", "text", [x[:1] for x in PAIRS], {}, "masked_token"),
        ("encoder", "a,b,label", SCORED, NAMED, "regression"),
        ("embedder", "a,b,label", SCORED, NAMED | {"task": "regression"}, "regression"),
        ("embedder", "a,b,label", SCORED, NAMED, "regression"),
        ("encoder", "sentence1,sentence2,score", SCORED, {}, "set task=embedding"),
        ("embedder", "sentence1,sentence2,label", CLASSES, {}, "set .* task=classification"),
        ("embedder", "text,german", PAIRS, {}, "set .* task=embedding"),
        ("embedder", "question,answer", YES_OR_NO, {}, "set task=embedding .* data.text_column"),
        ("embedder", "question,context", PAIRS, {}, "set task=embedding if"),
        ("decoder", "question,answer", PAIRS, {}, "set text_column"),
        ("embedder", "query,positive,is_good", CLASSES, {}, "set data.label_column"),
        ("embedder", "text,label", YES_OR_NO, {"task": "embedding"}, "set .* data.pair_column"),
        ("embedder", "text,label", YES_OR_NO, {"data__query_prompt": "q"}, "use data.template"),
        ("embedder", "a,b", PAIRS, NAMED | {"data__template": "a {text}"}, "no data.template"),
        ("embedder", "text1,text2,score", [(*x, 0.5) for x in PAIRS], {}, "the same texts or"),
    ],
)
def test_the_task_follows_from_the_columns(model, header, rows, settings, want, models, tmp_path):
    asked = config(models[model], table(tmp_path / "a.csv", header, rows), **settings)
    if " " in want:
        with pytest.raises(UserError, match=want):
            prepare(asked)
    else:
        job = prepare(asked)
        assert job.config.task == want
        assert job.architecture.embeds == (want == "embedding")


def test_a_record_may_leave_out_its_negative(models, tmp_path):
    records = [{"query": a, "positive": b} | ({"negative": c} if c else {}) for a, b, c in TRIPLES]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    paths = tmp_path / "a.jsonl", table(tmp_path / "a.csv", "query,positive,negative", TRIPLES)
    got, want = (sunformer.evaluate(models["embedder"], x) for x in paths)
    assert "negative" not in records[0]
    assert got == want


def test_named_classes_are_no_scores(models):
    pyarrow = pytest.importorskip("pyarrow")
    feature = {"_type": "ClassLabel", "names": ["entailment", "neutral", "contradiction"]}
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    rows = [{"sentence1": a, "sentence2": b, "label": c} for a, b, c in CLASSES]
    with pytest.raises(UserError, match="need not rise with similarity"):
        sunformer.evaluate(models["embedder"], pyarrow.Table.from_pylist(rows, metadata=metadata))


@pytest.mark.parametrize(
    "rows",
    [
        [(f"q {n}", f"a {n // 2}") for n in range(100)],
        [(f"q {n}", f"a {n}")[::step] for n in range(50) for step in (1, -1)],
        [(f"t {n}", f"t {n + 1}") for n in range(90)] + PAIRS[:10],
    ],
)
def test_no_text_is_on_both_sides_of_the_split(rows, models, tmp_path):
    asked = config(models["encoder"], table(tmp_path / "a.csv", "query,positive", rows))
    dataset = prepare(asked).dataset
    train, held_out = (set(x.labels.ravel()) for x in (dataset.train, dataset.validation))
    assert len(train) + len(held_out) == len({text for row in rows for text in row})
    assert 0 < len(held_out) < len(train) / 3


def test_a_sentence_encoder_keeps_a_head_that_it_has(models, tmp_path):
    both = shutil.copytree(models["embedder"], tmp_path / "both")
    shutil.copytree(models["encoder"], both, dirs_exist_ok=True)
    model, tokens = sunformer.load_model(both), np.array([[1, 2, 3]])
    np.testing.assert_array_equal(model(tokens), sunformer.load_model(models["encoder"])(tokens))
    assert np.linalg.norm(sunformer.embed(model, ["a"])) == pytest.approx(1)


def test_an_export_keeps_the_similarity_and_names_the_prompts(tmp_path):
    file = "config_sentence_transformers.json"
    folder = save_model(tmp_path / "model", pooling="mean")
    (folder / file).write_text(json.dumps({"prompts": dict(PROMPTS), "similarity_fn_name": "dot"}))
    sunformer.export(folder, tmp_path / "out")
    written = json.loads((tmp_path / "out" / file).read_text())
    assert (written["similarity_fn_name"], written["prompts"]["document"]) == ("dot", "p: ")


def test_an_empty_row_of_a_table_has_its_vector(models, tmp_path):
    (tmp_path / "a.csv").write_text("text,x\none,a\n,\n\nthree,b\n,\n")
    want = sunformer.embed(models["embedder"], ["one", "", "three"])
    np.testing.assert_array_equal(sunformer.embed(models["embedder"], tmp_path / "a.csv"), want)


@pytest.mark.parametrize("model", ["embedder", "decoder"])
def test_packed_texts_have_the_vectors_of_single_ones(model, models):
    model = sunformer.load_model(models[model])
    texts = ["", *("word " * (n % 9) + str(n) for n in range(12))]
    inputs = model.tokenize([text[:38] for text in texts])
    states, mask = np.asarray(model.hidden_states(**inputs)), inputs["attention_mask"]
    if model.architecture.embeds:
        want = (states * mask[..., None]).sum(1)
        want /= np.linalg.norm(want, axis=1, keepdims=True)
    else:
        want = states[np.arange(len(texts)), mask.sum(1) - 1]
    got = sunformer.embed(model, [text[:38] for text in texts])
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert sunformer.embed(model, []).shape == (0, 16)


def test_the_command_writes_a_vector_for_each_line(models, command, tmp_path):
    lines = ["first", "", "x" * 100, "last"]
    (tmp_path / "a.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    flags = "embed", f"--model={models['embedder']}", f"--data={tmp_path}/a.txt"
    summary = command(*flags, "--prompt_name=document", f"--out={tmp_path}/a.npy")
    assert (summary["rows"], summary["dimensions"]) == (4, 16)
    want = sunformer.embed(models["embedder"], [("p: " + line)[:40] for line in lines])
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), want, atol=1e-6)

    command(*flags, "--prompt=p: ", "--policy=int8", f"--out={tmp_path}/a.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [row["row"] for row in rows] == [1, 2, 3, 4]
    assert 1e-5 < abs(np.array([row["embedding"] for row in rows]) - want).max() < 0.02
    with pytest.raises(UserError, match=r"must end in \.npy or \.jsonl"):
        sunformer.embed(models["embedder"], lines, tmp_path / "a.csv")
    with pytest.raises(UserError, match="not one of the model's: query, passage, document"):
        sunformer.embed(models["embedder"], lines, prompt_name="title")


DENSE = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("modules.json", [DENSE], "Dense"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling_mode_max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(file, change, named, tmp_path):
    folder = save_model(tmp_path / "model", pooling="mean")
    stored = json.loads((folder / file).read_text())
    (folder / file).write_text(
        json.dumps(stored + change if change == [DENSE] else stored | change)
    )
    with pytest.raises(UserError, match=named):
        sunformer.embed(folder, ["a"])
    with pytest.raises(UserError, match=named):
        prepare(config(folder, table(tmp_path / "a.csv", "query,positive", PAIRS)))
    classes = table(tmp_path / "b.csv", "text,label", YES_OR_NO)
    assert prepare(config(folder, classes)).config.task == "classification"


@pytest.mark.slow
def test_a_run_learns_resumes_and_exports(models, tmp_path):
    path = table(tmp_path / "a.csv", "anchor,positive", PAIRS)
    settings = {"data__validation_path": str(path), "data__query_prompt": "? "}
    settings |= {"data__document_prompt": "! "}
    settings |= {"optimizer__learning_rate": 0.01, "train__best_metric": "ndcg_at_10"}
    asked = config(models["encoder"], path, train__steps=40, **settings)
    summary = sunformer.train(asked, tmp_path / "run")
    assert summary["val_ndcg_at_10"] > read_metrics(tmp_path / "run")[0]["val_ndcg_at_10"] + 0.3
    assert sunformer.train(asked, tmp_path / "run")["val_loss"] == summary["val_loss"]

    sunformer.export(tmp_path / "run", tmp_path / "out")
    prompts = sunformer.load_model(tmp_path / "out").architecture.search_prompts
    assert prompts == ("? ", "! ")
    other = [{"query": a, "passage": b} for a, b in PAIRS]
    found = sunformer.evaluate(tmp_path / "out", other)
    assert found["loss"] == pytest.approx(summary["val_loss"], abs=1e-4)
    with pytest.raises(UserError, match="use `embed`"):
        sunformer.predict(tmp_path / "out", ["a"])
