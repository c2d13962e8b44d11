"""Chats with tool calls and their results."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from sunformer.config.fields import DataConfig
from sunformer.data.encoding import Encoder
from sunformer.data.readers import Notes
from sunformer.data.records import read_records
from sunformer.data.sources import open_source
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.errors import UserError
from sunformer.tasks.causal_lm import CausalLM

PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}CALLS</s>{% endfor %}" + PROMPT
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}"
CALLS += "{{ c.function.arguments | tojson }}{% endfor %}"
WITH_CALLS = PLAIN.replace("CALLS", CALLS)
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + WITH_CALLS
FUNCTION = {"name": "add", "arguments": {"a": 1}}


def chat(call, result="2"):
    return [
        {"role": "user", "content": "1+1", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": [{"type": "text", "text": "Two"}]},
    ]


@pytest.fixture
def seen(tmp_path):
    """Each example's text, and the part of it that carries the loss."""

    def read(template, **row):
        tokenizer = HubTokenizer(ByteTokenizer(True).files() | {"chat_template.jinja": template})
        (path := tmp_path / "a.jsonl").write_text(json.dumps(row))
        records = read_records(open_source(DataConfig(str(path))), Notes())
        examples = CausalLM().examples(records, Encoder(tokenizer, 999), Notes())
        return [tuple(map(tokenizer.spelled, (x.tokens, x.tokens[x.scored]))) for x, *_ in examples]

    return read


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"type": "function", "function": FUNCTION}, "2"),
        ({"id": "7", "function": FUNCTION | {"arguments": '{"a": 1}'}}, 2),
        (FUNCTION, "2"),
    ],
)
def test_calls_carry_the_loss_and_results_do_not(seen, call, result):
    ((text, scored),) = seen(WITH_TOOLS, messages=chat(call, result), tools='[{"name": "add"}]')
    start = '[{"name": "add"}]user:1+1</s>assistant:add{"a": 1}</s>'
    assert text == start + "tool:2</s>assistant:Two</s>"
    assert scored == 'add{"a": 1}</s>Two</s>'


@pytest.mark.parametrize(
    ("template", "call", "message"),
    [
        (PLAIN, FUNCTION, "line 1: the chat has tool calls, which the chat template leaves out"),
        (WITH_CALLS, FUNCTION, "has tools, which"),
        (WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'"), FUNCTION, "results"),
        (WITH_TOOLS, FUNCTION | {"arguments": "{a"}, "call to 'add' are no JSON object"),
        (WITH_TOOLS, {"arguments": {}}, "needs its function's name"),
    ],
)
def test_nothing_is_dropped_in_silence(seen, template, call, message):
    with pytest.raises(UserError, match=message):
        seen(template, messages=chat(call), tools=[{"name": "add"}])


def test_a_call_from_parquet_has_only_its_own_arguments(tmp_path):
    arguments = [{"a": 1}, {"b": 2}]
    calls = [{"role": "assistant", "tool_calls": [FUNCTION | {"arguments": x}]} for x in arguments]
    parquet.write_table(pyarrow.table({"messages": [[x] for x in calls]}), tmp_path / "a.parquet")
    records = read_records(open_source(DataConfig(str(tmp_path / "a.parquet"))), Notes())
    assert [x.text[0]["tool_calls"][0]["function"]["arguments"] for x in records] == arguments


def test_a_turn_that_the_template_rewrites_is_learned_as_it_is_generated(seen):
    thinks_last = PLAIN.replace("CALLS", "{{ '!' if loop.last and m.role == 'assistant' }}")
    turns = zip(("user", "assistant") * 2, "abcd", strict=True)
    assert seen(thinks_last, messages=[{"role": x, "content": y} for x, y in turns]) == [
        ("user:a</s>assistant:b</s>user:c</s>assistant:d!</s>", "d!</s>"),
        ("user:a</s>assistant:b!</s>", "b!</s>"),
    ]
