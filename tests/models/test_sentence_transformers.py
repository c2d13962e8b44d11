"""Embeddings, losses, metrics and files, against sentence-transformers."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import sunformer
from sunformer.tasks.embedding import cosent_loss, in_batch_losses

pytest.importorskip("sentence_transformers", reason="needs the extra `peers`")
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

from tests.models.random_models import save
from third_party.sentence_jobs import retrieval_metrics

pytestmark = pytest.mark.slow
TEXTS = ["a", "", " The Élan ", "far too long to fit " * 4, "two\nlines"]
PAIRS = [(f"query {n % 12}", f"{n * n % 19} is the answer") for n in range(20)]


def save_theirs(case, pooling, folder):
    save(case, folder / "base")
    settings = folder / "base/tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"padding_side": "right"}))
    parts = [modules.Transformer(str(folder / "base"), max_seq_length=30)]
    parts += [modules.Pooling(24, pooling), *[modules.Normalize()] * (pooling == "mean")]
    prompts = {"query": "q: ", "document": "d: ", "title": "t: "}
    model = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="title")
    model.save(str(folder / "theirs"), create_model_card=False)
    return model


@pytest.mark.parametrize(
    ("case", "pooling"), [("bert", "cls"), ("roberta", "mean"), ("qwen3", "lasttoken")]
)
def test_their_model_loads_here_and_its_export_there(case, pooling, tmp_path):
    theirs, ours = save_theirs(case, pooling, tmp_path), sunformer.load_model(tmp_path / "theirs")
    sunformer.export(ours, tmp_path / "out")
    exported = SentenceTransformer(str(tmp_path / "out"))
    for name in (None, "query", "document"):
        want = theirs.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose(sunformer.embed(ours, TEXTS, prompt_name=name), want, atol=1e-4)
        np.testing.assert_allclose(exported.encode(TEXTS, prompt_name=name), want, atol=1e-5)


def test_a_lora_run_in_each_format(tmp_path):
    save("bert", tmp_path / "base")
    rows = [{"query": a, "positive": b} for a, b in PAIRS]
    settings = {"model.pretrained": str(tmp_path / "base"), "model.lora_rank": 2, "train.steps": 3}
    sunformer.train("finetune", tmp_path / "run", data=rows, overrides=settings)
    run = sunformer.load_model(tmp_path / "run")
    want = sunformer.embed(run, TEXTS)
    assert abs(want - sunformer.embed(tmp_path / "base", TEXTS)).max() > 1e-3
    for format in ("hf", "peft"):
        sunformer.export(run, tmp_path / format, format=format)
        np.testing.assert_allclose(sunformer.embed(tmp_path / format, TEXTS), want, atol=1e-5)
        theirs = SentenceTransformer(str(tmp_path / format))
        np.testing.assert_allclose(theirs.encode(TEXTS), want, atol=1e-4)

    metrics = sunformer.evaluate(run, rows)
    for name, value in retrieval_metrics(theirs, PAIRS).items():
        assert metrics[name] == pytest.approx(value)

    assert sunformer.export(run, tmp_path / "gguf", format="gguf")["files"] == ["model.gguf"]
    sunformer.export(run, tmp_path / "hlo", format="stablehlo")
    program = jax.export.deserialize(bytearray((tmp_path / "hlo/model.jaxexport").read_bytes()))
    weights = load_file(tmp_path / "hlo/weights.safetensors")
    got = program.call(weights, *run.tokenize(TEXTS[:3]).values())
    np.testing.assert_allclose(got, want[:3], atol=1e-4)


def test_the_losses_equal_theirs():
    vectors = torch.nn.functional.normalize(
        torch.randn(6, 3, 8, generator=torch.Generator()), dim=2
    )
    columns, ours, ids = vectors.unbind(1), vectors.numpy(), np.arange(1, 19).reshape(6, 3)
    want = losses.MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(columns, None)
    assert jax.jit(in_batch_losses)(ours, ids, ours, ids).mean() == pytest.approx(want.item(), 1e-5)
    scores, cosines = np.arange(6) % 4 / 3, (ours[:, 0] * ours[:, 1]).sum(1)
    want = losses.CoSENTLoss(None).compute_loss_from_embeddings(columns[:2], torch.tensor(scores))
    assert jax.jit(cosent_loss)(cosines, scores, scores >= 0) == pytest.approx(want.item(), 1e-5)


@pytest.mark.hub
def test_minilm_in_float32_and_in_int8(on_the_hub):
    name = on_the_hub("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["How do I reset my PIN?", "Ich habe meine Karte verloren.", "word " * 300]
    want = SentenceTransformer(name).encode(texts)
    np.testing.assert_allclose(sunformer.embed(name, texts), want, atol=1e-4)
    assert (sunformer.embed(name, texts, policy="int8") * want).sum(1).mean() > 0.99
