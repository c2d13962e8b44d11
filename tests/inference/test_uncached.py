"""A user's block or back end generates the tokens of its own forward pass."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sunformer
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.config.fields import KernelConfig, ModelConfig
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.inference.chat import Chat
from sunformer.inference.generation import free_run
from sunformer.inference.model import Model
from sunformer.models.families import from_scratch
from sunformer.models.transformer import Transformer
from sunformer.trees import by_name

LENGTH = 16


class Unchanged(sunformer.Block):
    pass


class Declared(sunformer.Block):
    supports_kv_cache = True


class Masked(Declared):
    def attend(self, x, context):
        at = jnp.arange(x.shape[1])
        mask = context.mask._replace(mask=(at[:, None] - at[None] < 2)[None, None])
        return super().attend(x, context._replace(mask=mask))


class Summed(sunformer.Block):
    """It runs at the training's length alone."""

    def feed_forward(self, x, context):
        return super().feed_forward(jnp.tri(LENGTH) @ x, context)


class Rolled(sunformer.Block):
    """Its first position reads the last one, which padding would be."""

    def feed_forward(self, x, context):
        return super().feed_forward(x + jnp.roll(x, 1, axis=1), context)


def _nearby(q, k, v, *, causal, scale, mask=None):
    return sunformer.attention(q, k, v, causal=causal, scale=scale, mask=mask, window=2)


NEARBY = sunformer.Backend("nearby")
NEARBY.register("attention", _nearby)


def build(block=None, kernels=None, family="gpt2"):
    sizes = {"layers": 1, "width": 16, "heads": 2, "seq_len": LENGTH, "vocab_size": 256}
    a = from_scratch(ModelConfig(family=family, **sizes))
    weights = {k: 9 * x for k, x in by_name(nnx.state(Transformer(a, rngs=nnx.Rngs(0)))).items()}
    a = dataclasses.replace(a, block=block and f"{__name__}:{block.__name__}")
    files = ByteTokenizer().files()
    spec = json.loads(files["tokenizer.json"])
    spec["model"]["vocab"] = {k: x for k, x in spec["model"]["vocab"].items() if x < 128}
    files["tokenizer.json"] = json.dumps(spec)
    files["chat_template.jinja"] = "{% for x in messages %}{{ x.content }}{% endfor %}"
    usage = Usage(seq_len=LENGTH)
    stored = ModelSource("random", a, lambda _: dict(weights), HubTokenizer(files), {}, usage)
    return Model(stored, sunformer.Policy(), kernels)


def scores(model, tokens, length=LENGTH):
    """The next token's log-probabilities, by a forward pass at that length."""
    logits = model.logits(np.resize(np.int32(tokens), (1, length)))
    return jax.nn.log_softmax(np.asarray(logits)[0, len(tokens) - 1, :128])


def greedy(model, prompt, count, is_padded=True):
    tokens = list(prompt.encode())
    for _ in range(count):
        tokens.append(int(scores(model, tokens, LENGTH if is_padded else len(tokens)).argmax()))
    return bytes(tokens[len(prompt) :]).decode()


@pytest.fixture(scope="module")
def masked():
    return build(Masked)


def test_a_block_with_a_mask_generates_and_chats_with_it(masked):
    prompts = ["abcdef", "x", "12 3"]
    want = [greedy(masked, prompt, 8) for prompt in prompts]
    assert sunformer.generate(masked, prompts, max_new_tokens=8) == want
    how = {"temperature": 0, "top_k": None, "top_p": None, "seed": 0, "beams": 1, "stop": []}
    chat = Chat(masked, max_new_tokens=4, **how)
    pieces = []
    chat.reply("abcdef", pieces.append)
    chat.reply("x", pieces.append)
    assert "".join(pieces) == want[0][:4] + greedy(masked, f"abcdef{want[0][:4]}x", 4)


def test_a_runs_sample_and_a_beam_search_use_the_mask(masked):
    prompt = list(b"abcdef")
    assert bytes(free_run(masked, prompt, 8, 0, 0.0)).decode() == greedy(masked, "abcdef", 8)
    first = np.asarray(scores(masked, prompt))
    totals = np.array([first[n] + np.asarray(scores(masked, [*prompt, n])) for n in range(128)])
    best = bytes(divmod(int(totals.argmax()), 128)).decode()
    assert sunformer.generate(masked, "abcdef", max_new_tokens=2, beams=128) == best


@pytest.mark.parametrize(("block", "count"), [(Summed, 8), (Rolled, 2)])
def test_a_block_that_mixes_positions_outside_attention(block, count):
    model = build(block)
    prompts = ["ab", "xy", "12", "q?"]
    want = [greedy(model, prompt, count, is_padded=block is Summed) for prompt in prompts]
    assert sunformer.generate(model, prompts, max_new_tokens=count) == want


def test_a_users_attention_back_end_sees_positions_and_not_slots():
    model = build(kernels=KernelConfig(attention_backend="nearby"))
    assert sunformer.generate(model, "abcdef", max_new_tokens=8) == greedy(model, "abcdef", 8)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_sampling_gives_the_same_with_and_without_the_cache(family):
    cached = build(Declared, family=family)
    uncached = build(Unchanged, family=family)
    assert (cached.supports_kv_cache, uncached.supports_kv_cache) == (True, False)
    how = {"max_new_tokens": 6, "temperature": 2, "top_k": 20}
    prompts = ["abcdef", "x", "12 3"]
    assert sunformer.generate(uncached, prompts, **how) == sunformer.generate(
        cached, prompts, **how
    )
