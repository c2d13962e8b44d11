"""Runs each recipe of docs/finetuning.md as it is printed, with small models under its names."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.checkpoints.workdir import read_metrics
from sunformer.config.fields import ModelConfig
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.jobs.export import write_folder
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import weight_shapes

PAGE = (Path(__file__).parents[2] / "docs/finetuning.md").read_text(encoding="utf-8")
RECIPE = re.compile(r"## ([^\n]+)\n\n`(\S+)`:\n\n```\w+\n(.*?)```\n\n```sh\n(.*?)```", re.DOTALL)
RECIPES = {title: rest for title, *rest in RECIPE.findall(PAGE)}
FAMILIES = {"distilbert": "distilbert", "Qwen": "qwen2", "google": "t5"}  # by owner; or else BERT
TEMPLATE = (
    "{{ tools or '' }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls }}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_small(name):
    family = FAMILIES.get(name.partition("/")[0], "bert")
    a = from_scratch(ModelConfig(1, 16, 2, None, 512, 260, family=family), pad=256)
    rng = np.random.default_rng(0)
    weights = {k: rng.normal("gain" in k, 0.02, x).astype("f") for k, x in weight_shapes(a).items()}
    tokenizer = HubTokenizer(ByteTokenizer(True).files() | {"chat_template.jinja": TEMPLATE})
    write_folder(ModelSource(name, a, lambda _: weights, tokenizer, {}, Usage()), "hf", Path(name))


def test_every_script_on_the_page_is_a_recipe():
    assert len(RECIPES) == PAGE.count("```sh") > 5


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe(title, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, content, script = RECIPES[title]
    Path(file).write_text(content, encoding="utf-8")
    for name in re.findall(r"pretrained=(\S+)", script):
        save_small(name)
    for line in script.replace("\\\n", "").splitlines():
        command(*shlex.split(line)[1:])
    first, *_, last = read_metrics(Path(re.findall(r"--workdir=(\S+)", script)[-1]))
    assert last["val_loss"] != first["val_loss"]
    assert all(Path(out).exists() for out in re.findall(r"--out=(\S+)", script))
