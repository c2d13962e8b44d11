"""Beam search. A beam inherits its parent's block table row, so no KV cache is copied."""

from collections.abc import Collection, Sequence

import numpy as np

from sunformer.inference.decoding import new_token_limit
from sunformer.inference.model import Model
from sunformer.inference.scheduler import seen
from sunformer.inference.uncached import make_decoder


def beam_search(
    model: Model,
    prompts: Sequence[np.ndarray],
    new_tokens: int,
    beams: int,
    stop_tokens: Collection[int],
    rows: int,
    repetition_penalty: float = 1.0,
) -> list[list[int]]:
    """Returns each prompt's continuation of highest mean log-probability, for up to `rows`.

    As in Transformers, the penalty here multiplies the log-probability of a repeated token.
    """
    decoder = make_decoder(model, prompts, new_tokens, rows, beams)
    vocab_size = model.tokenizer.size
    decoder.start({n * beams: prompt for n, prompt in enumerate(prompts)}, new_tokens)
    limits = [new_token_limit(model, prompt, new_tokens) for prompt in prompts]
    scores = np.where(np.arange(beams) == 0, 0.0, -np.inf)[None].repeat(rows, 0)
    sequences: list[list[list[int]]] = [[[]] * beams for _ in range(rows)]
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in prompts]
    searching = set(range(len(prompts)))
    length = 0
    while searching:
        length += 1
        tokens, parents = np.zeros((2, rows, beams), int)
        live = np.isin(np.arange(rows), list(searching)).repeat(beams)
        all_logits = decoder.logits(live).reshape(rows, beams, -1)
        for row in sorted(searching):
            logits = all_logits[row] - all_logits[row].max(1, keepdims=True)
            logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
            if repetition_penalty != 1:
                sequences_so_far = decoder.tokens[row * beams : (row + 1) * beams]
                logprobs[seen(sequences_so_far, vocab_size)] *= repetition_penalty
            totals = (logprobs + scores[row][:, None]).ravel()
            top_count = min((len(stop_tokens) + 1) * beams, len(totals))  # `beams` do not stop
            best = np.argpartition(-totals, top_count - 1)[:top_count]

            candidates = []
            for rank, choice in enumerate(best[np.argsort(-totals[best])].tolist()):
                parent, token = divmod(choice, vocab_size)
                if token not in stop_tokens and length < limits[row]:
                    candidates.append((totals[choice], parent, token))
                elif rank < beams:
                    finished[row].append(
                        (totals[choice] / length, [*sequences[row][parent], token])
                    )
            finished[row] = sorted(finished[row], reverse=True)[:beams]
            worst = finished[row][-1][0] if len(finished[row]) == beams else -np.inf
            if not candidates or candidates[0][0] / length <= worst:
                searching.remove(row)
                continue
            candidates += [(-np.inf, 0, 0)] * beams
            scores[row], parents[row], tokens[row] = zip(*candidates[:beams], strict=True)
            pairs = zip(parents[row], tokens[row].tolist(), strict=True)
            sequences[row] = [[*sequences[row][parent], token] for parent, token in pairs]
        decoder.extend(
            tokens.ravel().tolist(), (parents + beams * np.arange(rows)[:, None]).ravel().tolist()
        )
    return [each[0][1] for each in finished]
