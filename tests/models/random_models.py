"""Small models of each family, which Transformers writes."""

import pytest

from sunformer.data.tokenizers import ByteTokenizer

pytest.importorskip("transformers", reason="needs the extra `peers`")
from third_party import hub_reference as theirs

GPT = {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 48}
USUAL = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
USUAL |= {"intermediate_size": 40, "max_position_embeddings": 48}
DISTIL = {"dim": 24, "n_layers": 1, "n_heads": 3, "hidden_dim": 40, "max_position_embeddings": 48}
T5 = {
    "d_model": 24,
    "d_kv": 4,
    "d_ff": 40,
    "num_layers": 2,
    "num_decoder_layers": 1,
    "num_heads": 3,
}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
T5 |= {"decoder_start_token_id": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GROUPED = USUAL | {"num_key_value_heads": 1}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 5}
GEMMA |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
MODERN = USUAL | {"local_attention": 7, "global_attn_every_n_layers": 2, "local_rope_theta": 30.0}
MODERN |= {"cls_token_id": None, "sep_token_id": None}
BIASED = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
LABELS = {"id2label": dict(enumerate("abc"))}
CASES = {
    "gpt2": ("next_token", GPT),
    "llama": (
        "next_token",
        USUAL | {"num_key_value_heads": 1, "head_dim": 12, "rope_parameters": LLAMA3},
    ),
    "mistral": ("next_token", GROUPED | {"sliding_window": 5}),
    "qwen2": ("next_token", GROUPED),
    "qwen3": ("next_token", GROUPED | LATE_WINDOW | {"head_dim": 12, "attention_bias": True}),
    "gemma3_text": ("next_token", GROUPED | GEMMA),
    "nanochat": ("next_token", GROUPED | {"attention_bias": True, "final_logit_softcapping": 2.0}),
    "gptj": ("next_token", GPT | {"rotary_dim": 4}),
    "bloom": ("next_token", {"hidden_size": 24, "n_layer": 2, "n_head": 3}),
    "bert": ("masked_token", USUAL),
    "roberta": ("masked_token", USUAL),
    "distilbert": ("masked_token", DISTIL),
    "xlm-roberta": ("masked_token", USUAL | {"num_hidden_layers": 1}),
    "mpnet": ("masked_token", USUAL),
    "modernbert": ("masked_token", MODERN),
    "t5": ("seq2seq", T5),
    "t5 gated": ("seq2seq", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2 classifier": ("classification", GPT | LABELS | {"n_layer": 1}),
    "bert classifier": ("classification", USUAL | LABELS | {"num_hidden_layers": 1}),
    "roberta classifier": ("classification", USUAL | LABELS | {"num_hidden_layers": 1}),
    "distilbert classifier": ("classification", DISTIL | LABELS),
    "modernbert classifier": ("classification", MODERN | LABELS | {"classifier_pooling": "mean"}),
    "gemma3_text classifier": ("classification", GROUPED | GEMMA | LABELS),
    "bert tagger": ("token_classification", USUAL | LABELS | {"num_hidden_layers": 1}),
    "modernbert tagger": ("token_classification", MODERN | LABELS | BIASED),
    "gpt2 tagger": ("token_classification", GPT | LABELS | {"n_layer": 1}),
    "qwen2 tagger": ("token_classification", GROUPED | LABELS | {"num_hidden_layers": 1}),
}


def save(case, folder, **changes):
    task, settings = CASES[case]
    marks = {"pad_token_id": 1, "bos_token_id": 257, "eos_token_id": 258, "vocab_size": 260}
    theirs.save_random(folder, task, case.split()[0], **marks | settings | changes)
    for name, text in ByteTokenizer(marked=True).files().items():
        (folder / name).write_text(text, encoding="utf-8")
    return task
