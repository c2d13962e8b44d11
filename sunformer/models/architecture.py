"""What a user sets of a model, and the whole description that a model is built from."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass
class ModelConfig:
    layers: int = 4
    width: int = 128
    heads: int = 4
    kv_heads: int | None = None  # default: heads
    seq_len: int = 128
    vocab_size: int | None = None  # default: the tokenizer's
    bias: bool = False
    dropout: float = 0.0
    post_norm: bool = False  # normalise the stream after each branch, and not the branch's input
    remat: bool = False  # recompute each block in the backward pass
    feed_forward: int | None = None  # default: 4 times the width
    family: str = "gpt2"
    pretrained: str | None = None  # a hub name, a folder or a workdir, which decides the shape
    experts: int | None = None  # in place of each block's one feed-forward layer
    experts_per_token: int = 1
    capacity_factor: float = 1.25  # an expert's places, over its even share
    balance_weight: float = 0.05
    z_weight: float = 1e-3
    block: str | None = None  # module:name of a subclass of sunformer.Block
    module: str | None = None  # module:name of an NNX model of your own, in place of all this


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Checkpoints store this, so a field keeps its meaning, and a new one needs a default."""

    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int
    vocab_size: int
    context: int | None = None  # the longest sequence, if there is one

    causal: bool = True
    encoder_layers: int = 0  # if there are any, the other layers attend to their output
    start_token: int = 0  # the decoder's first input, after an encoder

    # A norm before each branch, after each, or one for two branches side by side.
    norm: Literal["pre", "post", "parallel"] = "pre"
    rms: bool = False
    epsilon: float = 1e-5
    embedding_norm: bool = False
    final_norm: bool = True
    activation: str = "gelu"
    gated: bool = False
    scaled_scores: bool = True
    attention_bias: bool = True
    attention_out_bias: bool = True  # if false, only queries, keys and values have theirs
    mlp_bias: bool = True
    norm_bias: bool = True

    positions: Literal["learned", "rotary", "alibi", "buckets"] = "learned"
    first_position: int = 0  # rows of the learned table that are passed over
    # A causal classifier reads the last token that is not this one. In an encoder, it takes no
    # position from the tokens after it, and has the row before the first position.
    pad_token: int | None = None
    token_types: int = 0
    frequencies: tuple[float, ...] = ()  # rotary: radians per position, for each pair of features
    interleaved: bool = False  # rotary: pairs are neighbours, and not half a rotation's width apart
    buckets: int = 32
    max_distance: int = 128

    tied: bool = True  # logits come from the token embedding
    scaled_output: bool = False  # by width ** -0.5, before the logits
    head_bias: bool = False
    transform: str | None = None  # the activation of a dense layer and norm before the logits
    labels: tuple[str, ...] = ()  # if there are any, the head is a classifier
    pooler: Literal["tanh", "relu"] | None = None  # of a dense layer before the classifier

    experts: int = 0
    experts_per_token: int = 1
    capacity_factor: float = 1.25
    balance_weight: float = 0.05
    z_weight: float = 1e-3

    block: str | None = None  # module:name, if the block is a user's own
    dropout: float = 0.0
    remat: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Architecture":
        fields: dict[str, Any] = {k: tuple(x) if type(x) is list else x for k, x in stored.items()}
        return cls(**fields)
