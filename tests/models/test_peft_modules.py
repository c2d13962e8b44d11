"""What an adapter holds besides its factors, against PEFT: heads, tied tables and resized ones."""

import dataclasses
import json
import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource
from sunformer.config.fields import KernelConfig, ModelConfig
from sunformer.config.migrations import HEADS_BY_TASK
from sunformer.errors import UserError
from sunformer.jobs.adapting import with_adapters
from sunformer.jobs.export import write_folder
from sunformer.models.adapters import LORA_NAMES
from sunformer.models.families import FAMILIES, MODEL_TYPES
from sunformer.models.hub.repository import Repository
from sunformer.models.hub.weights import weight_shapes
from sunformer.models.transformer import abstract_model
from sunformer.tasks.registry import task_of
from sunformer.trees import map_named

pytest.importorskip("peft", reason="needs the extra `peers`")
from third_party import hub_reference as theirs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

USUAL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = USUAL | {"intermediate_size": 24, "max_position_embeddings": 16}
GROUPED = WIDE | {"num_key_value_heads": 1, "head_dim": 8}
BASES = {
    "gpt2": ("next_token", USUAL),
    "llama": ("next_token", GROUPED | {"tie_word_embeddings": True}),
    "mistral": ("next_token", GROUPED),
    "qwen2": ("next_token", GROUPED),
    "qwen3": ("next_token", GROUPED),
    "gemma3_text": ("next_token", GROUPED),
    "nanochat": ("next_token", GROUPED),
    "gptj": ("next_token", USUAL | {"rotary_dim": 4}),
    "bloom": ("next_token", USUAL),
    "t5": ("seq2seq", USUAL | {"d_kv": 4, "d_ff": 24, "decoder_start_token_id": 0}),
    "bert": ("masked_token", WIDE),
    "roberta": ("masked_token", WIDE),
    "distilbert": ("masked_token", USUAL | {"hidden_dim": 24}),
    "vit": ("pictures", WIDE | {"image_size": 4, "patch_size": 2, "num_labels": 5}),
}
LABELS = {"classification": tuple("abc"), "regression": ("score",)}
LABELS |= {"pictures": tuple("abc"), "token_classification": tuple("abc")}
SLOW = pytest.mark.slow
QUICK_HEADS = ("roberta", "classification"), ("vit", "pictures")
TOKENS = np.random.default_rng(0).integers(3, 20, size=(2, 7))
PICTURES = np.random.default_rng(0).standard_normal((2, 3, 4, 4), "f")


def every_head():
    for model_type, name in MODEL_TYPES.items():
        family = FAMILIES[name]
        yield model_type, BASES[model_type][0]
        if family.classes[1] and not family.reads_images:
            yield model_type, "classification"
            yield model_type, "regression"
        if family.tagger:
            yield model_type, "token_classification"


def mostly_slow(cases, *quick):
    """Marks every case as slow but those that start as one of `quick` does."""
    return [
        x if any(x[: len(start)] == start for start in quick) else pytest.param(*x, marks=SLOW)
        for x in cases
    ]


def save_base(folder, family, task=None):
    marks = {"vocab_size": 20, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    own_task, settings = BASES[family]
    theirs.save_random(folder / "base", task or own_task, family, **marks | settings)
    return folder / "base"


def save_adapter(folder, family, task=None, base_task=None, **settings):
    base = save_base(folder, family, base_task)
    settings = {
        "target_modules": "all-linear",
        "exclude_modules": ["classifier", "score"],
    } | settings
    theirs.save_random_adapter(folder / "adapter", base, task or BASES[family][0], **settings)
    return folder / "adapter"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def our_logits(stored):
    """Uncompiled, so that all of these models share their operations."""
    a = stored.architecture
    weights = stored.weights()
    model, shapes = abstract_model(a, kernels=KernelConfig("xla", attention_fusion="none"))
    model = nnx.merge(nnx.graphdef(model), map_named(lambda k, _: jnp.array(weights[k]), shapes))
    places = np.full((2, 1), 6 if a.causal else 0) if a.pools else None
    if a.reads_images:
        patches = PICTURES.reshape(2, 3, 2, 2, 2, 2).transpose(0, 2, 4, 1, 3, 5).reshape(2, 4, -1)
        patches = np.pad(patches, [(0, 0), (1, 0), (0, 0)])
        return model(
            jnp.zeros((2, 5), int), None, Packing(gather_positions=places, patches=patches)
        )
    source = jnp.array(TOKENS) if a.encoder_layers else None
    return model(jnp.array(TOKENS), None, Packing(gather_positions=places, source=source))


def pefts_logits(folder, task, **settings):
    model = theirs.load_adapter(folder, task, **settings)
    inputs = PICTURES if task == "pictures" else TOKENS
    return theirs.logits(model, inputs, TOKENS if task == "seq2seq" else None)


def assert_close(got, want):
    np.testing.assert_allclose(np.reshape(got, want.shape), want, atol=1e-4)


def assert_read_and_written_back(adapter, task, **settings):
    want = pefts_logits(adapter, task, **settings)
    stored = ModelSource.from_hub(str(adapter))
    assert_close(our_logits(stored), want)
    write_folder(stored, "peft", adapter.with_name("again"))
    assert_close(pefts_logits(adapter.with_name("again"), task, **settings), want)
    return stored


def trained(base, task, also=(), targets=None):
    """Returns what a LoRA run on `base` gives, if it trains the weights that end as in `also`."""
    stored = ModelSource.from_hub(str(base))
    a = with_adapters(stored.architecture, ModelConfig(lora_rank=3, lora_targets=targets))
    if task in LABELS:
        label_task = "classification" if task == "pictures" else task
        a = dataclasses.replace(a, labels=LABELS[task], **HEADS_BY_TASK[label_task])
    weights = stored.read_for(a)
    rng = np.random.default_rng(0)
    for name, shape in weight_shapes(a).items():
        if name.endswith((*LORA_NAMES, *also)) or (a.labels and name.startswith("head/")):
            weights[name] = rng.normal(0, 0.25, shape).astype("f")
    return dataclasses.replace(
        stored, architecture=a, open_weights=lambda _: weights, base=str(base)
    )


def assert_written_and_read_back(stored, task, out):
    want = np.asarray(our_logits(stored))
    write_folder(stored, "peft", out)
    labels = stored.architecture.labels
    settings = {"num_labels": len(labels)} if labels else {}
    their_task = "classification" if task == "regression" else task
    assert_close(pefts_logits(out, their_task, **settings), want)
    again = ModelSource.from_hub(str(out))
    assert_close(our_logits(again), want)
    assert again.architecture.labels == labels
    assert task_of(again.architecture).name == task_of(stored.architecture).name
    assert again.architecture.tied == stored.architecture.tied


@pytest.mark.parametrize(("family", "task"), mostly_slow(every_head(), *QUICK_HEADS))
def test_our_adapter_of_every_family_and_head_goes_to_peft_and_back(family, task, tmp_path):
    assert_written_and_read_back(trained(save_base(tmp_path, family), task), task, tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "task"), mostly_slow([x for x in every_head() if x[1] != "regression"], *QUICK_HEADS)
)
def test_pefts_adapter_of_every_family_and_head_comes_here_and_back(family, task, tmp_path):
    settings = {"modules_to_save": ["classifier"]} if task == "pictures" else {}
    if (family, task) == ("bert", "classification"):
        settings["base_task"] = task  # as in the published ones, the base has a pooler
    if (family, task) == ("distilbert", "classification"):
        settings["modules_to_save"] = ["pre_classifier"]
    assert_read_and_written_back(save_adapter(tmp_path, family, task, **settings), task)


@pytest.mark.parametrize(
    ("family", "also", "targets"),
    mostly_slow(
        [
            ("llama", ["table"], None),
            ("gpt2", ["table", "gain"], None),
            ("t5", ["table"], None),
            ("bert", ["head/projection/bias"], None),
            ("roberta", ["table", "head/projection/bias", "head/dense/kernel"], None),
            ("vit", ["table", "gain"], "q_proj,value"),
            ("vit", [], "patch_embedding"),
        ],
        ("llama",),
    ),
)
def test_other_weights_that_were_trained_go_to_peft(family, also, targets, tmp_path):
    task = BASES[family][0]
    stored = trained(save_base(tmp_path, family), task, also, targets)
    assert_written_and_read_back(stored, task, tmp_path / "out")


@pytest.mark.parametrize("tying", [False, True])
@pytest.mark.parametrize(
    ("family", "modules"),
    mostly_slow(
        [
            ("llama", ["embed_tokens"]),
            ("llama", ["lm_head"]),
            ("llama", ["embed_tokens", "lm_head"]),
            ("gemma3_text", ["embed_tokens"]),
            ("gpt2", ["wte"]),
            ("gpt2", ["lm_head"]),
            ("bert", ["cls"]),
            ("bert", ["decoder"]),
            ("bert", ["word_embeddings"]),
            ("roberta", ["lm_head"]),
            ("distilbert", ["vocab_projector"]),
            ("t5", ["shared"]),
        ],
        ("llama",),
        ("bert", ["cls"]),
    ),
)
def test_modules_to_save_on_either_side_of_a_tie(family, modules, tying, tmp_path):
    adapter = save_adapter(tmp_path, family, modules_to_save=modules, ensure_weight_tying=tying)
    task = BASES[family][0]
    stored = assert_read_and_written_back(adapter, task)
    write_folder(stored, "hf", tmp_path / "hf")
    merged = theirs.logits(
        theirs.load(tmp_path / "hf", task), TOKENS, TOKENS if task == "seq2seq" else None
    )
    assert_close(merged, pefts_logits(adapter, task))


def test_an_encoder_and_a_decoder_with_their_own_embeddings_are_refused(tmp_path):
    adapter = save_adapter(tmp_path, "t5", modules_to_save=["embed_tokens"])
    with pytest.raises(UserError, match=r"modules_to_save has made decoder\.embed_tokens"):
        ModelSource.from_hub(str(adapter))


@pytest.mark.parametrize(
    ("family", "task", "modules"),
    mostly_slow(
        [
            ("llama", "next_token", None),
            ("llama", "next_token", ["embed_tokens"]),
            ("llama", "classification", None),
            ("mistral", "next_token", ["embed_tokens", "lm_head"]),
            ("gptj", "next_token", None),
            ("bert", "masked_token", None),
            ("t5", "seq2seq", None),
        ],
        ("llama",),
    ),
)
def test_a_resized_table(family, task, modules, tmp_path):
    adapter = save_adapter(tmp_path, family, task, rows=23, modules_to_save=modules)
    assert assert_read_and_written_back(adapter, task, rows=23).architecture.vocab_size == 23


@pytest.mark.parametrize(
    ("family", "task", "modules", "names_its_class"),
    mostly_slow(
        [
            ("bert", "classification", ["classifier", "pooler"], True),
            ("bert", "token_classification", ["classifier"], True),
            ("roberta", "classification", ["classifier"], False),
            ("roberta", "token_classification", ["classifier"], False),
            ("distilbert", "classification", ["classifier", "pre_classifier"], False),
            ("llama", "classification", ["score"], False),
            ("llama", "token_classification", ["score"], False),
        ],
        ("bert", "classification"),
        ("llama",),
    ),
)
def test_a_classifier_with_no_task_type(family, task, modules, names_its_class, tmp_path):
    adapter = save_adapter(tmp_path, family, task, task_type=None, modules_to_save=modules)
    if not names_its_class:
        edit(adapter / "adapter_config.json", auto_mapping=None)
    assert task_of(assert_read_and_written_back(adapter, task).architecture).name == task


def test_a_head_that_could_be_of_two_kinds_is_refused(tmp_path):
    adapter = save_adapter(tmp_path, "bert", "token_classification")
    edit(adapter / "adapter_config.json", task_type=None)
    with pytest.raises(UserError, match="whole texts or each token; set task_type"):
        ModelSource.from_hub(str(adapter))


def test_a_config_json_beside_an_adapter_names_its_labels(tmp_path):
    adapter = save_adapter(tmp_path, "roberta", "classification")
    shutil.copy(tmp_path / "base/config.json", adapter)
    labels = {"id2label": {"0": "sad", "1": "long"}, "problem_type": "multi_label_classification"}
    edit(adapter / "config.json", **labels)
    a = assert_read_and_written_back(adapter, "classification").architecture
    assert (task_of(a).name, a.labels) == ("multi_label", ("sad", "long"))


def test_an_adapter_in_a_whole_models_folder_is_on_that_model(tmp_path):
    adapter = save_adapter(tmp_path, "llama")
    want = pefts_logits(adapter, "next_token")
    for path in (tmp_path / "base").iterdir():
        path.rename(adapter / path.name)
    assert_close(our_logits(ModelSource.from_hub(str(adapter))), want)


def test_an_adapter_is_not_exported_onto_a_base_that_has_changed(tmp_path):
    base = save_base(tmp_path, "llama")
    stored = trained(base, "next_token")  # it holds its weights, as a loaded run does
    config = (base / "config.json").read_text()
    edit(base / "config.json", rms_norm_eps=0.5)
    with pytest.raises(UserError, match=r"config\.json of the base model .* has changed"):
        write_folder(stored, "peft", tmp_path / "out")

    (base / "config.json").write_text(config)
    for path in base.glob("*.safetensors"):
        save_file({name: x + 1 for name, x in load_file(path).items()}, path)
    with pytest.raises(UserError, match="or it has changed; use the format hf"):
        write_folder(stored, "peft", tmp_path / "out")


def test_a_tagger_that_transformers_lacks_is_refused(tmp_path):
    stored = trained(save_base(tmp_path, "gptj"), "token_classification")
    with pytest.raises(UserError, match="gptj cannot label tokens"):
        write_folder(stored, "peft", tmp_path / "out")


def test_the_base_is_opened_at_the_adapters_revision_which_an_export_keeps(tmp_path, monkeypatch):
    adapter = save_adapter(tmp_path, "llama")
    edit(adapter / "adapter_config.json", revision="v2")
    opened = mock.Mock(wraps=Repository)
    monkeypatch.setattr("sunformer.checkpoints.model_source.Repository", opened)
    write_folder(ModelSource.from_hub(str(adapter)), "peft", tmp_path / "out")
    opened.assert_called_with(str(tmp_path / "base"), "v2")
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["revision"] == "v2"
