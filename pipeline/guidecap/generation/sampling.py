"""Sample captions from a decoder's distribution, with a temperature and top-p (Holtzman et al., 2020)."""

import numpy as np
import torch
from torch import Tensor

from guidecap.decoders.inputs import ImageInputs
from guidecap.decoders.interface import Decoder
from guidecap.generation.search import Hypothesis, Search
from guidecap.text.corpus import END

MIN_TEMPERATURE = 1e-4  # replaces a temperature of 0, which means greedy search
SEED_FEATURE_COUNT = 24  # the indices of this many of an image's largest features seed its samples


class Sampler(Search):
    @torch.inference_mode()
    def __call__(
        self, decoder: Decoder, images: ImageInputs, candidate_count: int = 1
    ) -> list[list[Hypothesis]]:
        """Return `candidate_count` samples per image, unsorted, so that a larger count only appends more."""
        device = images.features.device
        uniform_values = self._generate_uniform_values(images.features, candidate_count)
        sample_count, step_count = uniform_values.shape
        sequences = torch.full((sample_count, step_count), END, device=device)
        log_probs = uniform_values.new_zeros(sample_count)
        active_indices = torch.arange(sample_count, device=device)
        cache = decoder.start(images)
        parent_rows = active_indices // candidate_count
        token_ids = sequences[:, 0].clone()

        for step in range(step_count):
            logits, cache = decoder.step(token_ids, parent_rows, cache)
            next_log_probs = self.compute_next_log_probabilities(logits, sequences[active_indices, :step])
            token_ids = self._sample_tokens(next_log_probs, uniform_values[active_indices, step, None])
            sequences[active_indices, step] = token_ids
            log_probs[active_indices] += next_log_probs.gather(1, token_ids[:, None])[:, 0]
            (parent_rows,) = torch.nonzero(token_ids != END, as_tuple=True)
            active_indices = active_indices[parent_rows]
            token_ids = token_ids[parent_rows]
            if not len(active_indices):
                break

        trimmed_sequences = (sequence[: sequence.index(END)] for sequence in sequences.tolist())
        unnormalized_costs = (-log_probs).log().tolist()
        samples = [
            Hypothesis(sequence, log_prob, cost - self.log_omega[len(sequence)])
            for sequence, log_prob, cost in zip(
                trimmed_sequences, log_probs.tolist(), unnormalized_costs, strict=True
            )
        ]
        return [samples[start : start + candidate_count] for start in range(0, sample_count, candidate_count)]

    def _generate_uniform_values(self, features: Tensor, candidate_count: int) -> Tensor:
        """Return (sample_count, step_count) random values that depend only on the seed and the image.

        The order of its largest features identifies an image: it is robust to rounding, and needs no file.
        """
        image_seeds = np.argsort(-features.cpu().numpy(), stable=True)[:, :SEED_FEATURE_COUNT].tolist()
        generators = (
            np.random.default_rng([self.params.seed, sample_index, *image_seed])
            for image_seed in image_seeds
            for sample_index in range(candidate_count)
        )
        uniform_values = np.stack(
            [generator.random(len(self.log_omega), np.float32) for generator in generators]
        )
        return torch.from_numpy(uniform_values).to(features.device)

    def _sample_tokens(self, log_probs: Tensor, uniform_values: Tensor) -> Tensor:
        """Return one token id per row of `log_probs`, by inverse transform sampling."""
        temperature = 1 if self.params.temperature is None else max(self.params.temperature, MIN_TEMPERATURE)
        weights = (log_probs - log_probs.amax(1, keepdim=True)).div_(temperature).exp_()
        top_p = self.params.top_p or 1
        if top_p < 1:
            sorted_weights = weights.sort(1, descending=True).values
            sorted_mass = sorted_weights.cumsum(1)
            cutoff_indices = (sorted_mass < top_p * sorted_mass[:, -1:]).sum(1, keepdim=True)
            weights.masked_fill_(weights < sorted_weights.gather(1, cutoff_indices), 0)
        cumulative_weights = weights.cumsum_(1)
        thresholds = (1 - uniform_values) * cumulative_weights[:, -1:]
        return torch.searchsorted(cumulative_weights, thresholds)[:, 0]
