"""BERT: bidirectional and post-norm, with an embedding of token types."""

from sunformer.models.families.family import Family, Gguf, in_blocks, usual_keys, words

ENCODER = {"causal": False, "norm": "post", "embedding_norm": True, "final_norm": False}
ENCODER |= {"epsilon": 1e-12, "head_bias": True, "transform": "gelu"}
EMBEDDINGS = {
    "token_embedding": "~embeddings.word_embeddings",
    "position_embedding": "~embeddings.position_embeddings",
    "type_embedding": "~embeddings.token_type_embeddings",
    "embedding_norm": "~embeddings.LayerNorm",
}

FAMILY = Family(
    traits=ENCODER | {"token_types": 2, "pooler": "tanh"},
    classes=("BertForMaskedLM", "BertForSequenceClassification", "BertModel", "BertForPreTraining"),
    tagger=("BertForTokenClassification", "classifier"),
    tokenizer="Bert",
    keys=usual_keys(context=512, width=768, layers=12, heads=12, hidden=3072, vocab=30522)
    | {"activation": ("hidden_act", "gelu"), "epsilon": ("layer_norm_eps", 1e-12)}
    | {"token_types": ("type_vocab_size", 2)},
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    inert=words(
        "attention_probs_dropout_prob hidden_dropout_prob embedding_size directionality "
        "pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head "
        "pooler_type"
    ),
    read=lambda _, fields: {"transform": fields["activation"]},
    prefix="bert.",
    names=EMBEDDINGS
    | in_blocks(
        "encoder.layer",
        {
            "attention/qkv": "attention.self.query attention.self.key attention.self.value",
            "attention/out": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "mlp/hidden": "intermediate.dense",
            "mlp/out": "output.dense",
            "mlp_norm": "output.LayerNorm",
        },
    )
    | {
        "head/dense": "cls.predictions.transform.dense",
        "head/norm": "cls.predictions.transform.LayerNorm",
        "head/projection": "cls.predictions.decoder",
        "head/projection/bias": "cls.predictions",
    },
    classifier={"head/dense": "~pooler.dense", "head/projection": "classifier"},
    copies={"cls.predictions.decoder.bias": "cls.predictions.bias"},
    gguf=Gguf("bert"),
)
