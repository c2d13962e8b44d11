"""`Family`, the description of a model family, and the parts that several have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from sunformer.config.fields import ModelConfig
from sunformer.errors import UserError
from sunformer.json_settings import checked, require
from sunformer.models.architecture import Architecture

Value = Any  # of a setting, of whatever type JSON gave it
Fields = dict[str, Value]  # of an Architecture
HubConfig = dict[str, Value]  # a config.json

# Our activation, by Transformers' name. Export uses the first name of each.
ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "silu", "relu": "relu"}
ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
ACTIVATIONS |= {"relu2": "relu2"}
BIASES = ("attention_bias", "mlp_bias", "norm_bias")
NO_BIAS = dict.fromkeys(BIASES, False)
SCORE = {"head/projection": "score"}  # a decoder's classifier


class Gguf(NamedTuple):
    """A family's architecture in llama.cpp, which is code with few settings."""

    name: str
    activations: tuple[str, ...] = ("gelu", "gelu_tanh")
    ungated_activations: tuple[str, ...] | None = None  # if they differ
    attention_bias: bool = True  # whether it may have one
    interleaved: bool = False  # its rotation turns neighbours, and takes a factor for each pair
    full_every: int | None = None  # if it has a window, one in so many layers has none


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A model family: its fixed traits, and Hugging Face's names for its settings and weights.

    In a table of names, `#` is a block's number, and `~` starts a name inside the base model, which
    a file may hold with or without `prefix`. Several names are joined into one of our layers.
    One that ends in `!` is of a tensor, and not of the module that has it.
    """

    # Settings
    traits: Fields
    options: tuple[str, ...] = ()  # of the config's fields that only some families have
    from_scratch: Callable[[ModelConfig, int], Fields] = lambda _config, _pad_token: {}

    # config.json
    model_type: str | None = None  # if it is not the family's name
    classes: tuple[str, ...]  # the language model, any classifier, the bare model, then others
    tagger: tuple[str, str] | None = None  # the class that labels each token, and its head's name
    tokenizer: str | None = None  # its class, where no file names one
    insists: bool = False  # on that class, whatever the files name; None is tokenizer.json itself
    # The same model in a family that takes any tokenizer, if this one insists and there is one.
    equivalent: Callable[[Architecture], Architecture | None] = lambda _: None
    keys: dict[str, tuple[str, Value]]  # by field: its key, and the default
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # keys that override others
    fixed: HubConfig = dataclasses.field(default_factory=dict)  # keys with one supported value
    inert: tuple[str, ...] = ()  # keys that cannot change a result: dropout, other heads, relics
    derived: tuple[str, ...] = ()  # other keys, which `read` honours
    # These two convert what `keys` cannot say, from config.json and to it.
    read: Callable[[HubConfig, Fields], Fields] = lambda _stored, _fields: {}
    write: Callable[[Architecture, HubConfig], HubConfig] = lambda _a, stored: stored

    # Weights
    prefix: str
    names: dict[str, str]  # by our layer, or by our parameter
    classifier: dict[str, str]  # the names of that head
    # Parts of names that Transformers replaces, in this order, as it loads. PEFT uses the new ones.
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    shapes: Callable[[Architecture], dict[str, tuple[int, ...]]] = lambda _: {}  # if not matrices
    transposed: bool = True  # kernels are (outputs, inputs)
    qkv_by_head: bool = False  # each head's query, key and value lie together
    # The projections whose RoPE turns the other way, as ours would with each head's halves swapped.
    reversed_rope: tuple[str, ...] = ()
    # Tensors that a file may hold twice, by the name of the copy, which is the one that is used.
    copies: dict[str, str] = dataclasses.field(default_factory=dict)
    embedding_copies: tuple[str, ...] = ()  # tensors that must equal the token embedding
    unused: tuple[str, ...] = ()  # patterns of tensors that Transformers leaves out too
    gguf: Gguf | None = None

    @property
    def reads_images(self) -> bool:
        return "patch_size" in self.keys

    def completed(self, fields: Fields) -> Fields:
        """Returns `fields` over the traits. A size that is None follows from the others."""
        width, heads = fields["width"], fields["heads"]
        usual = {"kv_heads": heads, "head_size": width // heads, "feed_forward": 4 * width}
        return self.traits | usual | {name: x for name, x in fields.items() if x is not None}


def in_blocks(theirs: str, names: dict[str, str], ours: str = "blocks") -> dict[str, str]:
    """Expands one block's table of weight names to paths, with `#` for the block's number."""
    return {
        f"{ours}/#/{layer}": " ".join(f"~{theirs}.#.{name}" for name in joined.split())
        for layer, joined in names.items()
    }


def usual_keys(
    *, context: int, width: int, layers: int, heads: int, hidden: int, vocab: int
) -> dict[str, tuple[str, Value]]:
    return {
        "context": ("max_position_embeddings", context),
        "width": ("hidden_size", width),
        "layers": ("num_hidden_layers", layers),
        "heads": ("num_attention_heads", heads),
        "feed_forward": ("intermediate_size", hidden),
        "vocab_size": ("vocab_size", vocab),
    }


def usual_aliases(width: str, layers: str, heads: str) -> dict[str, str]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def hub_activation(a: Architecture) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == a.activation)


def full_layers(stored: HubConfig, count: int, is_full: Callable[[int], bool]) -> tuple[int, ...]:
    """Returns the layers with no sliding window: by `layer_types`, or else by their number."""
    kinds = "sliding_attention", "full_attention"
    listed = checked(stored, "layer_types", [kinds[is_full(number)] for number in range(count)])
    if len(listed) != count:
        raise UserError(f"layer_types has {len(listed)} entries, and num_hidden_layers is {count}")
    for kind in listed:
        require("layer_types", kind, kinds)
    return tuple(number for number, kind in enumerate(listed) if kind == kinds[1])
