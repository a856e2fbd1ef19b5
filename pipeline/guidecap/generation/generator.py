"""Generate ranked captions for images. This is the entry point of the stages, the commands and the API."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from guidecap.compute import process
from guidecap.compute.device import autocast, retry_with_smaller_batch
from guidecap.compute.workers import map_in_threads
from guidecap.decoders.inputs import ImageTable
from guidecap.decoders.prompts import PromptedDecoder
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.beam import BeamSearch
from guidecap.generation.params import DecodeParams
from guidecap.generation.proposals import is_reachable, score_sequences
from guidecap.generation.sampling import Sampler
from guidecap.generation.search import Hypothesis
from guidecap.semantic.guides import Guide, Reranker

MAX_LOGITS_PER_STEP = {"cpu": 1 << 22, "gpu": 1 << 26}  # determines the batch size
MAX_COST = 700  # exp(cost) would overflow for a Gaussian Omega far from its mean


@dataclass(frozen=True)
class Candidate:
    """A generated caption. The `caption` command writes some of the field names as JSON keys."""

    caption: str
    log_probability: float
    # log_probability / Omega(length) / exp(decode.rerank * cosine); for a sample, mean_log_probability
    score: float
    mean_log_probability: float  # per generated token, including the end token
    cosine: float | None  # the reranker's similarity to the image; None without a reranker
    token_ids: tuple[int, ...] = field(repr=False)
    confidence: float | None = None  # set by a captioner, from `mean_log_probability` and `cosine`
    is_proposal: bool = field(default=False, repr=False)  # whether it is from the guide, not from search


class CaptionGenerator:
    """Runs beam search, then reranks the final beam by each caption's cosine similarity to the image.

    The decoder prefers likely captions, which tend to be generic; the cosine prefers specific ones. It comes
    from `reranker` if there is one, otherwise from the guide: its CCA space, or its expected utility.
    The guide may also propose captions, which are ranked together with the beam.

    Samples also get cosines, for the confidence, but stay in sampling order.
    """

    def __init__(
        self, model: TrainedModel, guide: Guide, params: DecodeParams, reranker: Reranker | None = None
    ) -> None:
        self.model = model
        params = params.fill_nulls()
        self.params = params
        search_class = Sampler if params.is_sampling else BeamSearch
        self.search = search_class(model.vocabulary, params)
        self.reranker = (reranker or guide.reranker) if params.rerank else None
        # Only a pretrained decoder can tokenize any text, and `beam=1` must stay greedy search.
        is_pretrained = isinstance(model.members[0], PromptedDecoder)
        self.is_tunable = bool(is_pretrained and self.reranker and params.beam > 1 and not params.is_sampling)
        # The guide does not see an image's context, so its proposals would contradict it.
        can_propose = self.is_tunable and not reranker and not model.vocabulary.context_columns
        self.proposer = guide.proposer if can_propose and params.proposals else None

    def __call__(
        self,
        images: ImageTable,
        image_indices: Tensor,
        candidate_count: int = 1,
        reranker_features: np.ndarray | None = None,
    ) -> Iterator[list[Candidate]]:
        """Yield up to `candidate_count` candidates, best first, for each of `image_indices`.

        If the reranker has an image encoder, `reranker_features[n]` is its output for `image_indices[n]`.
        """
        is_cpu = images.device.type == "cpu"
        sizes = self.model.sizes
        hypothesis_count = candidate_count if self.params.is_sampling else self.params.beam
        elements_per_image = max(hypothesis_count * sizes.words, sizes.grid_tokens * sizes.grid_width)
        batch_size = max(1, MAX_LOGITS_PER_STEP["cpu" if is_cpu else "gpu"] // elements_per_image)
        has_several_batches = len(image_indices) > batch_size
        if is_cpu:  # a GPU retries with a smaller batch when it is out of memory
            batch_size = min(
                batch_size, self.model.architecture.model_class.max_search_batch_size or batch_size
            )
        image_indices = image_indices.to(images.device)
        image_count = len(image_indices)

        def generate_slice(start: int, batch_size: int) -> list[list[Candidate]]:
            batch_slice = slice(start, start + batch_size)
            batch_features = None if reranker_features is None else reranker_features[batch_slice]
            return self._generate_batch(images, image_indices[batch_slice], candidate_count, batch_features)

        # A custom decoder may keep state between steps, so only built-in decoders are shared among threads.
        is_thread_safe = not self.model.architecture.source
        if is_cpu and process.is_standalone and has_several_batches and is_thread_safe:
            thread_count = torch.get_num_threads()
            batch_size = _balance_batch_size(batch_size, image_count, thread_count)
            starts = range(0, image_count, batch_size)
            for results in map_in_threads(
                partial(generate_slice, batch_size=batch_size), starts, thread_count
            ):
                yield from results
        else:
            start = 0
            while start < image_count:
                results, batch_size = retry_with_smaller_batch(partial(generate_slice, start), batch_size)
                start += batch_size
                yield from results

    def _generate_batch(
        self,
        images: ImageTable,
        image_indices: Tensor,
        candidate_count: int,
        reranker_features: np.ndarray | None,
    ) -> list[list[Candidate]]:
        inputs = images.select_images(image_indices)
        should_reorder = self.reranker and not self.params.is_sampling
        hypothesis_count = self.params.beam if should_reorder else candidate_count
        with autocast(inputs.features.device, torch.float32):
            hypotheses_by_image = self.search(self.model.decoder, inputs, hypothesis_count)
        captions_by_image = [
            [self.model.vocabulary.decode_tokens(hypothesis.token_ids) for hypothesis in hypotheses]
            for hypotheses in hypotheses_by_image
        ]
        features = inputs.features.cpu().numpy() if reranker_features is None else reranker_features
        searched_counts = list(map(len, hypotheses_by_image))
        if self.proposer:
            self._append_proposals(images, image_indices, features, hypotheses_by_image, captions_by_image)
        if self.reranker:
            cosines_by_image = self.reranker.compute_similarities(features, captions_by_image)
        else:
            cosines_by_image = [[0.0] * len(captions) for captions in captions_by_image]

        candidates_by_image = []
        for hypotheses, captions, cosines, searched_count in zip(
            hypotheses_by_image, captions_by_image, cosines_by_image, searched_counts, strict=True
        ):
            proposal_flags = [index >= searched_count for index in range(len(hypotheses))]
            costs_and_candidates = list(
                map(self._build_candidate, hypotheses, captions, cosines, proposal_flags, strict=True)
            )
            if should_reorder:
                costs_and_candidates = sorted(costs_and_candidates, key=itemgetter(0))[:candidate_count]
            candidates_by_image.append([candidate for _, candidate in costs_and_candidates])
        return candidates_by_image

    def _append_proposals(
        self,
        images: ImageTable,
        image_indices: Tensor,
        features: np.ndarray,
        hypotheses_by_image: list[list[Hypothesis]],
        captions_by_image: list[list[str]],
    ) -> None:
        """Extend each image's hypotheses and captions by up to `decode.proposals` of the guide's."""
        decoder = self.model.members[0]
        assert self.proposer and isinstance(decoder, PromptedDecoder)
        sequences_by_image = [
            [ids for ids in decoder.encode_texts(texts) if is_reachable(ids, self.search)][
                : self.params.proposals
            ]
            for texts in self.proposer.propose_captions(features, captions_by_image)
        ]
        proposals_by_image = score_sequences(
            self.model, self.search, images, image_indices.tolist(), sequences_by_image
        )
        for hypotheses, captions, proposals in zip(
            hypotheses_by_image, captions_by_image, proposals_by_image, strict=True
        ):
            hypotheses += proposals
            captions += [self.model.vocabulary.decode_tokens(proposal.token_ids) for proposal in proposals]

    def _build_candidate(
        self, hypothesis: Hypothesis, caption: str, cosine: float, is_proposal: bool
    ) -> tuple[float, Candidate]:
        """Return the reranked cost of `hypothesis`, and its candidate."""
        cost = hypothesis.cost - (self.params.rerank or 0) * cosine
        generated_count = len(hypothesis.token_ids) + 1 - len(self.search.forced_ids)
        mean_log_probability = hypothesis.log_probability / generated_count
        # Length normalization does not apply to samples.
        score = mean_log_probability if self.params.is_sampling else -math.exp(min(cost, MAX_COST))
        return cost, Candidate(
            caption=caption,
            log_probability=hypothesis.log_probability,
            score=score,
            mean_log_probability=mean_log_probability,
            cosine=cosine if self.reranker else None,
            token_ids=tuple(hypothesis.token_ids),
            is_proposal=is_proposal,
        )


def _balance_batch_size(max_batch_size: int, image_count: int, thread_count: int) -> int:
    """Return a batch size, at most `max_batch_size`, with which all threads finish together."""
    batches_per_thread = math.ceil(image_count / (max_batch_size * thread_count))
    return math.ceil(image_count / (batches_per_thread * thread_count))
