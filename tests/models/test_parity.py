"""Against Transformers in float32, on small random models."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import sunformer
from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource
from sunformer.errors import UserError
from sunformer.inference.beam_search import beam_search
from sunformer.inference.decoding import KVCacheDecoder
from sunformer.inference.scheduler import Request, Sampling, sample_requests
from sunformer.jobs.export import write_folder
from sunformer.models.families import FAMILIES
from sunformer.models.hub.weights import write_weights
from sunformer.trees import by_name
from tests.models.random_models import CASES, save, theirs

TOKENS, SOURCE, TARGETS = np.random.default_rng(0).integers(2, 256, size=(3, 2, 19))


@pytest.mark.parametrize("case", CASES)
def test_logits_gradients_and_export(case, tmp_path):
    task = save(case, tmp_path)
    model, reference = sunformer.load_model(tmp_path), theirs.load(tmp_path, task)
    a, source, targets, places = model.architecture, None, TARGETS, None
    if task == "seq2seq":
        source = SOURCE[:, :17]
    if task == "classification":
        targets, places = TARGETS[:, :1] % 3, np.full((2, 1), 18 * a.causal)
    if task == "token_classification":
        targets = TARGETS % 3

    def loss(params, *arrays):
        run = nnx.merge(nnx.graphdef(model.abstract), params)
        return run.cross_entropy(*arrays[:3], None, arrays[3])[0], run(arrays[0], None, arrays[3])

    inputs = (
        TOKENS,
        targets,
        np.ones(targets.shape),
        Packing(gather_positions=places, source=source),
    )
    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(model.params, *inputs)
    want = theirs.logits(reference, TOKENS, source)
    np.testing.assert_allclose(np.reshape(logits, want.shape), want, atol=1e-4)
    wanted = theirs.gradients(reference, TOKENS, source, targets)
    got = write_weights(a, by_name(jax.device_get(grads)), FAMILIES[a.family].prefix)
    for name, x in got.items():
        np.testing.assert_allclose(x, wanted[name], atol=2e-5 + 1e-4 * abs(x).max(), err_msg=name)

    write_folder(model.source, "hf", tmp_path / "out")
    again = ModelSource.from_hub(str(tmp_path / "out"))
    assert again.architecture == a
    np.testing.assert_equal(again.weights(), model.source.weights())
    np.testing.assert_array_equal(
        theirs.logits(theirs.load(tmp_path / "out", task), TOKENS, source), want
    )


@pytest.mark.parametrize(
    "case", ["gpt2", "llama", "gemma3_text", "nanochat", "gptj", "bloom", "t5 gated"]
)
def test_decoding_unequal_prompts_together(case, tmp_path):
    reference = theirs.load(tmp_path, save(case, tmp_path))
    model, prompts = sunformer.load_model(tmp_path), [TOKENS[0], TOKENS[1, :3]]
    reference.generation_config.eos_token_id = None  # as these requests have no stop token
    requests = [Request(x, np.random.default_rng(0)) for x in prompts]
    got = [
        x
        for _, x in sample_requests(KVCacheDecoder(model, prompts, 12, 2), requests, 12, Sampling())
    ]
    assert got == [theirs.continued(reference, x.tolist(), 12) for x in prompts]
    if case in ("llama", "gemma3_text", "t5 gated"):
        reference.generation_config.eos_token_id = stop = got[0][5]
        found = beam_search(model, prompts, 12, 3, {stop}, rows=2)
        assert found == [theirs.continued(reference, x.tolist(), 12, beams=3) for x in prompts]


@pytest.mark.parametrize("case", [x for x in CASES if "tagger" not in x and x != "t5"])
@pytest.mark.slow
def test_int8_stays_close_and_decodes_as_it_reads(case, tmp_path):
    task = save(case, tmp_path)
    exact, model = (sunformer.load_model(tmp_path, policy=x) for x in ("float32", "int8"))
    floats = [k for k, x in model.weights.items() if isinstance(x, jax.Array) and x.ndim > 1]
    assert not [x for x in floats if "kernel" in x or "token_embedding" in x]
    tokens, packing = TOKENS[:1], Packing()
    if task == "seq2seq":
        tokens, packing = np.array([[256]]), Packing(source=TOKENS[:1])
    want, got = (np.asarray(x.logits(tokens, packing))[0] for x in (exact, model))
    if task != "classification":  # each row has a constant of its own
        want, got = (x - x.mean(1, keepdims=True) for x in (want, got))
    assert 0 < np.linalg.norm(got - want) < 0.08 * np.linalg.norm(want)
    if task in ("next_token", "seq2seq"):
        (decoder := KVCacheDecoder(model, [TOKENS[0]], 1, 1)).start({0: TOKENS[0]}, 1)
        last = decoder.logits(np.ones(1, bool))[0]
        assert np.linalg.norm(last - last.mean() - want[-1]) < 0.08 * np.linalg.norm(want[-1])


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        (
            {"model_type": "mamba"},
            {},
            "model_type='mamba' is not supported; the choices are 'gpt2'",
        ),
        ({"architectures": ["LlamaForQuestionAnswering"]}, {}, "choices are 'LlamaForCausalLM'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type='yarn' is not supported"),
        ({"hidden_act": "mish"}, {}, "hidden_act='mish' is not supported"),
        ({"auto_map": {"AutoModel": "own.Code"}}, {}, "auto_map=.* is not supported"),
        ({"hidden_size": "24"}, {}, "hidden_size='24' must be a valid int"),
        ({"intermediate_size": 41}, {}, r"gate_proj.weight is float32 \(40, 24\)"),
        ({"num_hidden_layers": 1}, {}, "layers.1.input_layernorm.weight has no place"),
        ({}, {"model.norm.weight": None}, "the weight norm.weight is missing"),
        ({}, {"lm_head.weight": None}, "the weight lm_head.weight is missing"),
        ({}, None, "Pickled weights are never loaded"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(config, weights, message, tmp_path):
    save("llama", tmp_path)
    tensors = {k: x for path in tmp_path.glob("*.safetensors") for k, x in load_file(path).items()}
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "pytorch_model.bin")
    if weights is not None:
        save_file(
            {k: x for k, x in tensors.items() if k not in weights}, tmp_path / "model.safetensors"
        )
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(UserError, match=message):
        sunformer.load_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changes", "rank"),
    [
        ("xlm-roberta", {}, None),
        ("mpnet", {}, 2),
        ("modernbert", {"classifier_pooling": "mean"}, 2),
    ],
)
def test_a_tuned_encoder_predicts_what_its_export_does(case, changes, rank, tmp_path):
    save(case, tmp_path / "base", **changes)
    rows = [{"text": str(n**3), "label": "abc"[n % 3]} for n in range(24)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"model.pretrained": str(tmp_path / "base"), "model.lora_rank": rank}
    settings |= {"data.path": str(data), "train.steps": 3, "optimizer.learning_rate": 0.03}
    sunformer.train("finetune", run := tmp_path / "run", overrides=settings | {"boost": "O1"})
    sunformer.predict(model := sunformer.load_model(run), data, out := tmp_path / "out.jsonl")
    sunformer.export(model, tmp_path / "hf")
    reference = theirs.load(tmp_path / "hf", "classification")
    for row, line in zip(rows, out.read_text().splitlines(), strict=True):
        logits = theirs.logits(reference, model.tokenize(row["text"])["input_ids"])[0]
        want = dict(zip("abc", np.array(jax.nn.softmax(logits)), strict=True))
        assert json.loads(line)["probabilities"] == pytest.approx(want, abs=1e-4)
