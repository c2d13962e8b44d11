"""XLM-RoBERTa (XLM-R): RoBERTa, with a SentencePiece Unigram tokenizer for many languages."""

import dataclasses

from sunformer.models.families import bert, roberta

FAMILY = dataclasses.replace(
    roberta.FAMILY,
    classes=("XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification", "XLMRobertaModel"),
    tagger=("XLMRobertaForTokenClassification", "classifier"),
    tokenizer="XLMRoberta",
    keys=bert.FAMILY.keys,
)
