"""DistilBERT: BERT without token types, under other names."""

from sunformer.models.families import bert
from sunformer.models.families.family import Family, Gguf, in_blocks, usual_aliases, words

FAMILY = Family(
    traits=bert.ENCODER | {"pooler": "relu"},
    classes=("DistilBertForMaskedLM", "DistilBertForSequenceClassification", "DistilBertModel"),
    tagger=("DistilBertForTokenClassification", "classifier"),
    tokenizer="Bert",
    keys={"width": ("dim", 768), "layers": ("n_layers", 6), "heads": ("n_heads", 12)}
    | {"feed_forward": ("hidden_dim", 3072), "activation": ("activation", "gelu")}
    | {"context": ("max_position_embeddings", 512), "vocab_size": ("vocab_size", 30522)},
    aliases=usual_aliases("dim", "n_layers", "n_heads"),
    inert=words(
        "attention_dropout dropout qa_dropout seq_classif_dropout sinusoidal_pos_embds tie_weights_"
    ),
    read=bert.FAMILY.read,
    prefix="distilbert.",
    names=bert.EMBEDDINGS
    | in_blocks(
        "transformer.layer",
        {
            "attention/qkv": "attention.q_lin attention.k_lin attention.v_lin",
            "attention/out": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "mlp/hidden": "ffn.lin1",
            "mlp/out": "ffn.lin2",
            "mlp_norm": "output_layer_norm",
        },
    )
    | {"head/dense": "vocab_transform", "head/norm": "vocab_layer_norm"}
    | {"head/projection": "vocab_projector"},
    classifier={"head/dense": "pre_classifier", "head/projection": "classifier"},
    unused=(r"^vocab_\w+\.",),
    gguf=Gguf("bert"),
)
