import dataclasses

import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.config.fields import ModelConfig
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.jobs.export import write_folder
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import weight_shapes

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture
def saved_model(tmp_path):
    """Saves a tiny model with large random weights and a tokenizer of bytes, and returns where."""

    def save(name, family="llama", head=None, tokenizer=None, **shape):
        shape = {"layers": 1, "width": 16, "heads": 2, "seq_len": 128, "vocab_size": 260} | shape
        a = from_scratch(ModelConfig(family=family, **shape), pad=256)
        a = dataclasses.replace(a, **(head or {}))
        rng = np.random.default_rng(list(name.encode()))
        shapes = weight_shapes(a)
        weights = {k: rng.normal("gain" in k, 0.3, x).astype("f") for k, x in shapes.items()}
        files = (tokenizer or ByteTokenizer(True)).files() | {"chat_template.jinja": TEMPLATE}
        source = ModelSource(name, a, lambda _: weights, HubTokenizer(files), {}, Usage())
        write_folder(source, "hf", tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.fixture
def trace(tmp_path):
    """Takes steps of SGD, and returns each one's loss and gradient norm, and the last val_loss."""

    def run(name, settings):
        found = []
        usual = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "train.steps": 3}
        usual |= {"train.log_every": 1, "train.eval_every": 0, "train.batch_size": 4}
        usual |= {"optimizer.schedule": "constant", "train.sample_tokens": 0}
        hooks = [lambda _, x: found.extend([x["loss"], x["grad_norm"]])]
        summary = sunformer.train(None, tmp_path / name, overrides=usual | settings, hooks=hooks)
        return [*found, summary["val_loss"]]

    return run
