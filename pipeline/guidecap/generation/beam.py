"""Batched beam search with length normalization (Jia et al., eq. 15).

Each image has `beam_size` hypotheses. Every step extends the active (unfinished) ones. The best of the
extensions and the finished hypotheses, by log-probability / Omega(length), form the next beam. They are
sorted by cost = log(-score), which gives the same order and cannot overflow.
"""

import torch
from torch import Tensor

from guidecap.decoders.inputs import ImageInputs
from guidecap.decoders.interface import Decoder
from guidecap.generation.search import Hypothesis, Search
from guidecap.text.corpus import END

TOKEN_GROUP_SIZE = 32


class BeamSearch(Search):
    @torch.inference_mode()
    def __call__(
        self, decoder: Decoder, images: ImageInputs, candidate_count: int = 1
    ) -> list[list[Hypothesis]]:
        """Return up to `candidate_count` finished, non-empty hypotheses per image, best first."""
        beam_size = self.params.beam
        candidate_count = min(candidate_count, beam_size)
        image_count = len(images.features)
        step_count = len(self.log_omega)
        device = images.features.device
        image_indices = torch.arange(image_count, device=device)[:, None]
        log_probs = images.features.new_zeros(image_count, beam_size)
        costs = torch.full_like(log_probs, torch.inf)  # inf marks an unused beam slot
        sequences = torch.full((image_count, beam_size, step_count), END, device=device)
        # Only active hypotheses have a row in the decoder's batch.
        is_active = (torch.arange(beam_size, device=device) == 0).expand(image_count, beam_size)
        cache = decoder.start(images)
        parent_rows = image_indices[:, 0]
        input_ids = sequences[:, 0, 0]

        for step in range(step_count):
            logits, cache = decoder.step(input_ids, parent_rows, cache)
            next_log_probs = self.compute_next_log_probabilities(logits, sequences[:, :, :step][is_active])
            decoder_rows = (is_active.flatten().cumsum(0) - 1).view(image_count, beam_size).clamp_min_(0)
            extension_log_probs, extension_slots, extension_token_ids = _select_extensions(
                next_log_probs, decoder_rows, log_probs.masked_fill(~is_active, -torch.inf)
            )
            extension_costs = (-extension_log_probs).log() - self.log_omega[step]

            # Finished hypotheses precede the extensions, so that the stable sort prefers them in a tie.
            finished_costs = costs.masked_fill(is_active, torch.inf)
            costs, order = torch.cat([finished_costs, extension_costs], 1).sort(dim=1, stable=True)
            costs = costs[:, :beam_size]
            selected_indices = order[:, :beam_size]
            is_extension = selected_indices >= beam_size
            extension_indices = selected_indices % beam_size
            slots = torch.where(is_extension, extension_slots.gather(1, extension_indices), selected_indices)
            token_ids = torch.where(is_extension, extension_token_ids.gather(1, extension_indices), END)
            log_probs = torch.cat([log_probs, extension_log_probs], 1).gather(1, selected_indices)
            sequences = sequences[image_indices, slots]
            sequences[:, :, step] = token_ids

            is_active = (token_ids != END) & (costs < torch.inf)
            if step < step_count - 1:
                is_active &= ~self._can_stop_early(costs, log_probs, is_active, step, candidate_count)
            parent_rows = decoder_rows.gather(1, slots)[is_active]
            input_ids = token_ids[is_active]
            if not len(input_ids):
                break

        results = (tensor[:, :candidate_count].tolist() for tensor in (sequences, log_probs, costs))
        return list(map(_build_hypotheses, *results, strict=True))

    def _can_stop_early(
        self, costs: Tensor, log_probs: Tensor, is_active: Tensor, step: int, candidate_count: int
    ) -> Tensor:
        """Return an (image_count, 1) mask of the images whose best `candidate_count` hypotheses are final.

        Stopping them changes no result: a log-probability can only decrease, and Omega is bounded by its
        maximum over the remaining steps.
        """
        max_active_log_probs = log_probs.masked_fill(~is_active, -torch.inf).amax(1)
        cost_lower_bounds = (-max_active_log_probs).log() - max(self.log_omega[step + 1 :])
        are_candidates_finished = ~is_active[:, :candidate_count].any(1)
        return (are_candidates_finished & (costs[:, candidate_count - 1] <= cost_lower_bounds))[:, None]


def _select_extensions(
    next_log_probs: Tensor, decoder_rows: Tensor, log_probs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probability, source beam slot and token id of each image's best extensions.

    `next_log_probs` has shape (active_count, vocabulary_size), and the others (image_count, beam_size).
    The best `beam_size` tokens lie in the best `beam_size` token groups, ranked by their maxima. A maximum is
    many times cheaper than a top-k, so the top-k runs on those groups only.
    """
    beam_size = decoder_rows.shape[1]
    vocabulary_size = next_log_probs.shape[1]
    full_group_count = vocabulary_size // TOKEN_GROUP_SIZE
    remainder_start = full_group_count * TOKEN_GROUP_SIZE
    full_groups = next_log_probs[:, :remainder_start].unflatten(1, (full_group_count, TOKEN_GROUP_SIZE))
    group_maxima = full_groups.amax(2)
    if remainder_start < vocabulary_size:
        group_maxima = torch.cat([group_maxima, next_log_probs[:, remainder_start:].amax(1, keepdim=True)], 1)
    best_groups = (group_maxima[decoder_rows] + log_probs[:, :, None]).flatten(1).topk(beam_size).indices
    slots = best_groups // group_maxima.shape[1]
    group_indices = best_groups % group_maxima.shape[1]

    # Shape (image_count, beam_size, TOKEN_GROUP_SIZE), up to the top-k.
    token_offsets = torch.arange(TOKEN_GROUP_SIZE, device=decoder_rows.device)
    token_ids = group_indices[:, :, None] * TOKEN_GROUP_SIZE + token_offsets
    row_offsets = decoder_rows.gather(1, slots)[:, :, None] * vocabulary_size
    flat_indices = row_offsets + token_ids.clamp_max(vocabulary_size - 1)
    token_log_probs = next_log_probs.flatten().index_select(0, flat_indices.flatten())  # MPS has no `take`
    total_log_probs = token_log_probs.view_as(flat_indices) + log_probs.gather(1, slots)[:, :, None]
    total_log_probs.masked_fill_(token_ids >= vocabulary_size, -torch.inf)
    best_log_probs, best_indices = total_log_probs.flatten(1).topk(beam_size)
    best_slots = slots.gather(1, best_indices // TOKEN_GROUP_SIZE)
    return best_log_probs, best_slots, token_ids.flatten(1).gather(1, best_indices)


def _build_hypotheses(
    sequences: list[list[int]], log_probs: list[float], costs: list[float]
) -> list[Hypothesis]:
    """Return the hypotheses of one image, without its unused beam slots."""
    return [
        Hypothesis(sequence[: sequence.index(END)], log_prob, cost)
        for sequence, log_prob, cost in zip(sequences, log_probs, costs, strict=True)
        if cost < torch.inf
    ]
