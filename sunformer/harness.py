"""A model for lm-evaluation-harness. Importing this registers it there as `sunformer`.

python -m sunformer.harness --model sunformer --model_args pretrained=M --tasks TASK
"""

import collections
import functools
import json
import logging
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from sunformer.data.chat import render_prompt, template_of
from sunformer.data.spelling import without_special_tokens
from sunformer.errors import UserError
from sunformer.files import JsonObject, PathName
from sunformer.inference.generation import Search, generate
from sunformer.inference.model import Model, load_model
from sunformer.inference.scoring import score, start_token

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; pip install 'sunformer[harness]'") from None

log = logging.getLogger("sunformer")

_USUAL_LENGTH = 2048  # for a model whose positions have no limit, as in the harness's `hf`
_Request = tuple[tuple[str, str] | None, list[int], list[int]]  # its texts, and their tokens


@register_model("sunformer")
class SunformerLM(TemplateLM):
    """A decoder or a T5, whose texts are tokenized and cut as by the harness's `hf` model.

    Args:
      pretrained: a hub name, a folder in that format, a run's workdir, or from `load_model`.
      policy: as for `load_model`, unless the model is loaded already.
      max_length: in tokens. The default is the model's context.
      chat_template_args: variables of the chat template, such as `enable_thinking`.
      batch_size, max_batch_size, device: the harness passes these, and they are not used. Requests
        are packed by their tokens, and run on JAX's default device.
    """

    def __init__(
        self,
        pretrained: Model | PathName,
        *,
        policy: str | None = None,
        max_length: int | None = None,
        chat_template_args: JsonObject | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Model):
            pretrained = load_model(pretrained, policy=policy or "float32")
        elif policy:
            raise UserError(f"policy={policy!r} cannot change a loaded model")
        self.model = pretrained
        a = pretrained.architecture
        if not a.generates:
            raise UserError(f"{pretrained.source.name} is neither a decoder nor a T5")
        self.backend = "seq2seq" if a.encoder_layers else "causal"
        self.max_length = max_length or a.context or _USUAL_LENGTH
        if not 0 < self.max_length <= (a.context or self.max_length):
            raise UserError(f"max_length={max_length} must be from 1 to the context, {a.context}")
        self._chat_template_args = chat_template_args
        self._encode = functools.lru_cache(16)(pretrained.tokenizer.encode)  # choices repeat a text

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.special_ids["eos"]

    @property
    def prefix_token_id(self) -> int:
        return start_token(self.model)

    @property
    def tokenizer_name(self) -> str:
        return self.model.source.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokenizer, tokens = self.model.tokenizer, self._encode(string)
        if add_special_tokens is False:
            return tokens.tolist()
        bare = without_special_tokens(tokenizer, tokens, at_end=False)
        return [*tokenizer.prefix, *bare.tolist(), *tokenizer.suffix]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UserError(f"only the default chat template can be used, not {chat_template!r}")
        return template_of(self.model.tokenizer) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[JsonObject], add_generation_prompt: bool = True
    ) -> str:
        """Renders a chat up to the assistant's turn, or else to the end of its last message."""
        return render_prompt(
            self.model.tokenizer,
            chat_history,
            variables=self._chat_template_args,
            continues=not add_generation_prompt,
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[_Request], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = []
        for texts, context, continuation in requests:
            if not continuation:  # whose likelihood of 1 would beat every other choice
                raise UserError(
                    f"the harness left no token for the continuation in {texts!r:.200}; give the "
                    "task a target_delimiter, so that it does not merge into the context"
                )
            room = self.max_length
            if len(continuation) > room:
                raise UserError(f"a continuation has {len(continuation)} tokens, past {room}")
            if self.backend == "causal":
                room -= len(continuation) - 1
            pairs.append((np.array(context[-room:]), np.array(continuation)))
        if cut := sum(len(x[0]) < len(y[1]) for x, y in zip(pairs, requests, strict=True)):
            log.warning("%d contexts lost their start, to fit %d tokens", cut, self.max_length)
        scores = score(self.model, pairs, per_token=True)
        results = [(float(x.logprobs.sum()), bool(x.is_greedy.all())) for x in scores]
        for (texts, _, _), result in zip(requests, results, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Returns each whole text's log-likelihood, summed over windows of `max_length`."""
        windows: list[_Request] = []
        owners = []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, context_len=1
            ):
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
                owners.append(number)
        totals = [0.0] * len(requests)
        for owner, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[owner] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """Continues each prompt. Those with the same settings are decoded together."""
        groups = collections.defaultdict(list)
        for number, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(number)
        texts = [""] * len(requests)
        for numbers in groups.values():
            search = _search(requests[numbers[0]].args[1])
            room = self.max_length - (search["max_new_tokens"] if self.backend == "causal" else 0)
            if room < 1:
                raise UserError(
                    f"the task asks for {search['max_new_tokens']} new tokens, which leaves its "
                    f"prompts none of {self.max_length}; lower max_gen_toks with --gen_kwargs"
                )
            encoded = (self.tok_encode(requests[n].args[0]) for n in numbers)
            prompts = [np.array(tokens[-room:] or [self.prefix_token_id]) for tokens in encoded]
            for number, text in zip(numbers, generate(self.model, prompts, **search), strict=True):
                texts[number] = text
                self.cache_hook.add_partial("generate_until", requests[number].args, text)
        return texts


def _search(settings: JsonObject) -> Search:
    """Translates a task's `generation_kwargs`, which have Transformers' names, to ours."""
    given: dict[str, Any] = dict(normalize_gen_kwargs(settings))
    samples = given.pop("do_sample")
    search = Search(
        max_new_tokens=given.pop("max_gen_toks"),
        stop=[text for text in given.pop("until") if text],
        beams=given.pop("num_beams", 1),
        repetition_penalty=given.pop("repetition_penalty", 1.0),
        seed=given.pop("seed", random.getrandbits(32)),  # which the harness's --seed decides
    )
    temperature = given.pop("temperature", 1.0)
    top_k, top_p, min_p = (given.pop(name, None) or None for name in ("top_k", "top_p", "min_p"))
    if given:
        raise UserError(f"the task's generation setting {min(given)!r} is not supported")
    if samples and temperature:
        search.update(Search(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p))
    return search


def main() -> None:
    """Runs the harness's own command line."""
    from lm_eval.__main__ import cli_evaluate

    from sunformer.cli.main import set_up_process

    set_up_process()
    try:
        cli_evaluate()
    except UserError as error:
        raise SystemExit(f"sunformer: {error}") from None


if __name__ == "__main__":
    main()
