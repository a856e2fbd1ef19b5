"""The base class of beam search and sampling: their decoding constraints and their result type."""

from dataclasses import dataclass

import torch
from torch import Tensor

from guidecap.compute.workers import raise_if_cancelled
from guidecap.generation.lengths import compute_log_omega
from guidecap.generation.params import DecodeParams
from guidecap.text.corpus import END, Vocabulary
from guidecap.text.prefixes import continues_word, should_precede_prefix

MIN_LOG_PROBABILITY = -1e30  # finite, so that a forced token can be selected even with probability 0


@dataclass(frozen=True)
class Hypothesis:
    token_ids: list[int]  # without the end token
    log_probability: float
    cost: float  # log(-log_probability / Omega(length)); lower is better


class Search:
    def __init__(self, vocabulary: Vocabulary, params: DecodeParams) -> None:
        self.params = params
        self.forced_ids = _select_forced_ids(vocabulary, params)
        self.word_continuation_ids = _find_word_continuations(vocabulary, self.forced_ids)
        default_max_length = vocabulary.max_length + (len(self.forced_ids) if params.prefix else 0)
        max_length = max(params.max_length or default_max_length, len(self.forced_ids))
        self.log_omega = [  # indexed by step
            compute_log_omega(length, params, vocabulary.length_mean, vocabulary.length_deviation)
            for length in range(1, max_length + 2)
        ]
        self.constraints = vocabulary.constraints if params.constrain else None

    def compute_next_log_probabilities(self, logits: Tensor, history: Tensor) -> Tensor:
        """Return the constrained log-probabilities of the token that follows each row of `history`.

        A forced token has probability 1. The end token is banned at the first step. At the last step, the
        result has only its column.
        """
        raise_if_cancelled()
        log_probs = logits.log_softmax(1, dtype=torch.float32)
        step = history.shape[1]
        if step < len(self.forced_ids):
            log_probs.fill_(-torch.inf)[:, self.forced_ids[step]] = 0
            return log_probs
        if step and step == len(self.forced_ids):
            log_probs[:, self.word_continuation_ids] = MIN_LOG_PROBABILITY
        is_last_step = step == len(self.log_omega) - 1
        must_end = is_last_step and self.params.is_sampling  # a sample has no alternative hypothesis
        if step and self.constraints and not must_end:
            banned_indices = self.constraints.find_banned_tokens(history.cpu().numpy())
            index_tensors = tuple(torch.from_numpy(indices).to(logits.device) for indices in banned_indices)
            log_probs[index_tensors] = MIN_LOG_PROBABILITY
        if step == 0:
            log_probs.clamp_min_(MIN_LOG_PROBABILITY)
            log_probs[:, END] = -torch.inf
        return log_probs[:, : END + 1].clamp_min(MIN_LOG_PROBABILITY) if is_last_step else log_probs


def _select_forced_ids(vocabulary: Vocabulary, params: DecodeParams) -> list[int]:
    """Return the ids of the trigger words and `params.prefix`."""
    trigger_ids = vocabulary.trigger_ids if params.constrain else []
    if not params.prefix or params.prefix.isspace():
        return trigger_ids
    trigger_text = vocabulary.decode_tokens(trigger_ids)
    leading_ids = trigger_ids if should_precede_prefix(trigger_text, params.prefix) else []
    return leading_ids + vocabulary.encode_prefix(params.prefix, starts_caption=not leading_ids)


def _find_word_continuations(vocabulary: Vocabulary, forced_ids: list[int]) -> list[int]:
    """Return the ids of the tokens that would change the last word of `forced_ids`, as "cat" to "cats"."""
    if not forced_ids or vocabulary.separator:
        return []
    last_character = vocabulary.decode_tokens(forced_ids)[-1:]
    return [
        token_id
        for token_id in range(END + 1, len(vocabulary.tokens))
        if continues_word(last_character, vocabulary.join_tokens([token_id]))
    ]
