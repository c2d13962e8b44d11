"""The architecture: the whole description that a model is built from."""

import dataclasses
from typing import Any, Literal

# What a head's outputs are, as Transformers names it. None is for a reranker's one logit.
ProblemType = (
    Literal["single_label_classification", "multi_label_classification", "regression"] | None
)
Pooling = Literal["mean", "cls", "lasttoken"]  # as sentence-transformers names them
HEAD_FIELDS = (
    *("labels", "per_token", "problem_type", "custom_task", "score_mean", "score_std"),
    *("pooling", "normalizes", "prompts", "default_prompt"),
)
ADAPTER_FIELDS = ("adapted", "adapter_rank", "adapter_alpha", "adapter_dropout")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A model's hyperparameters: its sizes, the options of its block, its head and adapters.

    Checkpoints store this, so a field keeps its meaning, and a new one needs a default.
    """

    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int  # fewer than `heads` is grouped-query attention (GQA)
    head_size: int
    feed_forward: int  # the MLP's hidden width
    vocab_size: int
    context: int | None = None  # the longest sequence, if there is one

    causal: bool = True
    encoder_layers: int = 0  # if there are any, the other layers cross-attend to their output
    start_token: int = 0  # the decoder's first input, after an encoder

    # A norm before each branch, after each, or one for two branches side by side.
    norm: Literal["pre", "post", "parallel"] = "pre"
    rms: bool = False  # RMSNorm in place of LayerNorm
    epsilon: float = 1e-5
    embedding_norm: bool = False
    skips_first_norm: bool = False  # the first block's attention reads the embedding's norm
    final_norm: bool = True
    activation: str = "gelu"
    gated: bool = False  # a gated MLP: SwiGLU or GeGLU, by the activation
    fused_gate: bool = False  # its gate and up projections are the halves of one layer
    scaled_scores: bool = True  # whether attention scores are scaled
    score_width: int | None = None  # they are scaled by this ** -0.5; by default, the head size
    head_norm: bool = False  # QK norm: of each head's query and key
    branch_norm: bool = False  # of each branch's output, as well as its input
    norm_gain: bool = True  # whether a norm has a gain
    gain_offset: bool = False  # a norm multiplies by 1 + its gain
    scaled_embedding: bool = False  # by width ** 0.5
    attention_bias: bool = True
    attention_out_bias: bool = True  # if false, only queries, keys and values have theirs
    mlp_bias: bool = True
    norm_bias: bool = True

    # "rotary" is RoPE, and "buckets" is T5's relative position bias.
    positions: Literal["learned", "rotary", "alibi", "buckets"] = "learned"
    first_position: int = 0  # rows of the learned table that are passed over
    # A causal classifier reads the last token that is not this one. In an encoder, it takes no
    # position from the tokens after it, and has the row before the first position.
    pad_token: int | None = None
    token_types: int = 0
    frequencies: tuple[float, ...] = ()  # RoPE: radians per position, for each pair of features
    rope_base: float | None = None  # that a config chose, from which those come
    interleaved: bool = False  # RoPE: pairs are neighbours, and not half a rotation's width apart
    relative_bias: bool = False  # T5's relative position bias, beside positions of another kind
    buckets: int = 32
    max_distance: int = 128
    window: int | None = None  # sliding window: a query sees keys less than this far away
    full_layers: tuple[int, ...] = ()  # those that have no window
    window_frequencies: tuple[float, ...] = ()  # of the others, if they differ

    # In a model of images, the class token is followed by square patches, row by row.
    image_size: int = 0
    patch_size: int = 0
    channels: int = 0

    tied: bool = True  # tied embeddings: logits come from the token embedding
    scaled_output: bool = False  # by width ** -0.5, before the logits
    head_bias: bool = False
    softcap: float | None = None  # logits over the vocabulary are softcap * tanh(logits / softcap)
    transform: str | None = None  # the activation of a dense layer and norm before the logits
    shared_transform: bool = False  # a head with labels has those too, and no pooler
    dense_bias: bool = True  # whether the head's dense layer has a bias
    labels: tuple[str, ...] = ()  # if there are any, the head has an output for each
    per_token: bool = False  # it labels each word, and not a whole text
    problem_type: ProblemType = "single_label_classification"
    custom_task: str | None = None  # module:name, if the task is a user's own
    # A regression's score is score_mean + score_std * output, so its weights suit any units.
    score_mean: float = 0.0
    score_std: float = 1.0
    pooler: Literal["tanh", "relu"] | None = None  # of a dense layer before the classifier
    # What an encoder's head reads for a whole text: its first token, or the mean of all.
    classifier_pooling: Literal["cls", "mean"] = "cls"

    pooling: Pooling | None = None  # if set, it gives a vector for each text, and has no head
    normalizes: bool = False  # that vector, to unit length
    prompts: tuple[tuple[str, str], ...] = ()  # a name, and what then goes before a text
    default_prompt: str | None = None  # one of those names

    experts: int = 0  # if there are any, each MLP is a mixture of experts (MoE)
    experts_per_token: int = 1  # the router's top-k
    gate_scale: float = 1.0
    balance_weight: float = 0.05  # of the load-balancing loss
    z_weight: float = 1e-3  # of the router's z-loss

    adapted: tuple[str, ...] = ()  # the layers that have a LoRA adapter: see adapters.py
    adapter_rank: int = 0
    adapter_alpha: float = 0.0
    adapter_dropout: float = 0.0

    block: str | None = None  # module:name, if the block is a user's own
    zero_init: bool = False  # of each branch's last layer, and of an untied head
    dropout: float = 0.0
    remat: bool = False  # gradient checkpointing of each block

    @property
    def is_causal_lm(self) -> bool:
        """Whether it is a decoder alone, whose head predicts the next token."""
        return self.causal and not (self.labels or self.embeds or self.encoder_layers)

    @property
    def is_masked_lm(self) -> bool:
        """Whether it is an encoder alone, whose head predicts hidden tokens."""
        return not (self.causal or self.labels or self.embeds or self.encoder_layers)

    @property
    def generates(self) -> bool:
        """Whether it can generate text."""
        return self.is_causal_lm or bool(self.encoder_layers and not self.labels)

    @property
    def is_reranker(self) -> bool:
        """Whether its one output scores a pair of texts."""
        return self.pools and self.problem_type is None and not self.custom_task

    @property
    def embeds(self) -> bool:
        """Whether it gives a sentence embedding, in place of logits."""
        return self.pooling is not None

    @property
    def search_prompts(self) -> tuple[str, str]:
        """Returns what goes before a query, and before a document."""
        named = dict(self.prompts)
        default = named.get(self.default_prompt or "", "")
        documents = [named[x] for x in ("document", "passage", "corpus") if x in named]
        return named.get("query", default), max(documents, key=bool, default=default)

    @property
    def reads_images(self) -> bool:
        return self.patch_size > 0

    @property
    def has_relative_bias(self) -> bool:
        """Whether attention adds a learned bias for each bucket of distances."""
        return self.relative_bias or self.positions == "buckets"

    @property
    def pools(self) -> bool:
        """Whether the head reads one vector for a whole text."""
        return bool(self.labels) and not self.per_token

    @property
    def pools_by_mean(self) -> bool:
        return self.pooling == "mean" or (self.pools and self.classifier_pooling == "mean")

    @property
    def has_transform(self) -> bool:
        """Whether the head starts with a dense layer, an activation and a norm."""
        if self.embeds:
            return False
        return bool(self.transform) and (self.shared_transform or not self.labels)

    @property
    def head_activation(self) -> str | None:
        """Returns the activation of the head's dense layer, or None if it has no such layer."""
        if self.has_transform:
            return self.transform
        return self.pooler if self.pools else None

    @property
    def gathers_early(self) -> bool:
        """Whether the last block's MLP may pass over the tokens that the head does not read."""
        # A router's loss is over all of them.
        return not (self.experts or self.block or self.pools_by_mean)

    def of_layer(self, number: int) -> "Architecture":
        """Returns the architecture with that block's norms, sliding window and RoPE frequencies."""
        a = dataclasses.replace(self, skips_first_norm=self.skips_first_norm and number == 0)
        if number in self.full_layers:
            return dataclasses.replace(a, window=None)
        return dataclasses.replace(a, frequencies=self.window_frequencies or self.frequencies)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Architecture":
        return cls(**{name: _with_tuples(x) for name, x in stored.items()})


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def without_adapters(a: Architecture) -> Architecture:
    return dataclasses.replace(a, **{x: getattr(Architecture, x) for x in ADAPTER_FIELDS})


def without_head(a: Architecture) -> Architecture:
    """Returns the architecture with its family's own head, over the vocabulary."""
    return dataclasses.replace(a, **{x: getattr(Architecture, x) for x in HEAD_FIELDS})
