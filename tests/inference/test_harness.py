"""Our model for lm-evaluation-harness answers as its own `hf` model does."""

import json
import re
from pathlib import Path

import pytest

from sunformer import UserError
from tests.models.random_models import save

pytest.importorskip("lm_eval", reason="needs the extras `harness` and `peers`")
pytest.importorskip("accelerate", reason="needs the extra `peers`")
import datasets
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from sunformer.harness import SunformerLM

ROOT = Path(__file__).parents[2]
LONG = "The river is wide, and the boat is small. " * 3
TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ mark * add_generation_prompt }}"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["llama", "t5"])
def both(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save(request.param, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    arguments = {"pretrained": str(folder), "max_length": 48, "chat_template_args": {"mark": ">"}}
    passed = {"device": "cpu", "batch_size": 1}
    return [get_model(x).create_from_arg_obj(arguments, passed) for x in ("sunformer", "hf")]


def ask(model, kind, requests):
    return getattr(model, kind)([Instance(kind, {}, x, n) for n, x in enumerate(requests)])


def test_log_likelihoods(both):
    pairs = [("A b", " c"), ("A b ", "d e"), ("", "x"), (LONG, "end"), ("<s>a", "b"), ("é", "你")]
    ours, theirs = (ask(model, "loglikelihood", pairs) for model in both)
    assert [x for x, _ in ours] == pytest.approx([x for x, _ in theirs], abs=1e-3)
    assert [x for _, x in ours] == [x for _, x in theirs]
    ours, theirs = (ask(model, "loglikelihood_rolling", [(LONG,), ("a",)]) for model in both)
    assert ours == pytest.approx(theirs, abs=1e-3)
    with pytest.raises(ValueError, match="no token for the continuation"):
        both[0]._loglikelihood_tokens([(("Tow", "er"), [5], [])])


def test_generation_and_chats(both):
    short = {"until": ["e"], "max_gen_toks": 9}
    requests = [("A b", short), (LONG, short | {"repetition_penalty": 2.0}), ("c", short)]
    ours, theirs = (ask(model, "generate_until", requests) for model in both)
    if both[0].backend == "seq2seq":  # for which `hf` adds the prompt's length to the limit
        theirs = [text[: len(own)] for text, own in zip(theirs, ours, strict=True)]
    assert ours == theirs
    assert max(map(len, ours)) > 5
    with pytest.raises(UserError, match="'typical_p' is not supported"):
        ask(both[0], "generate_until", [("a", {"typical_p": 0.5})])
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a b "}]
    for prompts in (True, False):
        assert both[0].apply_chat_template(chat, prompts) == both[1].apply_chat_template(
            chat, prompts
        )


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # a call to the web
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(
        "lm_eval.evaluator.TaskManager", lambda **_: TaskManager(include_defaults=False)
    )
    save("llama", Path("runs/mine"))
    rows = [{"question": "3,", "choices": ["9", "9" * 5], "answer": n} for n in (0, 0, 0, 1)]
    Path("capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    section = (ROOT / "docs/scoring.md").read_text("utf-8").split("# lm-evaluation-harness\n")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {})
    assert names["accuracy"] == 0.75  # the longer choice begins with the shorter, so is less likely
    with pytest.raises(UserError, match="max_length=99 must be from 1 to the context"):
        SunformerLM("runs/mine", max_length=99)
