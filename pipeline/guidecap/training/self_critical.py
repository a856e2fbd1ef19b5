"""Self-critical training on CIDEr-D (Rennie et al., 2017).

A sample's baseline is the mean reward of the image's other samples (Luo, 2020), which needs no greedy pass.
Every scored caption includes the end token. Without it, the model learns to stop in the middle of a phrase.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from guidecap.base.errors import Parameter, UserError
from guidecap.base.progress import log_message, track_progress
from guidecap.compute.device import autocast, disable_cudnn, use_deterministic_attention
from guidecap.decoders.inputs import Corpus, pack_batch
from guidecap.decoders.interface import Decoder
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.generator import CaptionGenerator
from guidecap.generation.params import DecodeParams
from guidecap.generation.sampling import Sampler
from guidecap.scoring.cider import Cider, select_reward_sigma
from guidecap.semantic.guides import NoGuide
from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.text.tokens import tokenize_terms
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.chunks import ChunkRunner
from guidecap.training.epochs import EpochMetrics, History, run_epochs, seed_generators
from guidecap.training.loss import backpropagate_cross_entropy
from guidecap.training.optimizers import get_trainable_parameters
from guidecap.training.params import ReinforceParams

GRADIENT_CLIP_VALUE = 5


class CiderReward:
    """CIDEr-D against the captions of one split, as the decoder's vocabulary decodes them."""

    def __init__(self, captions: EncodedCaptions, vocabulary: Vocabulary) -> None:
        self.references: dict[int, list[list[str]]] = defaultdict(list)
        sequences = np.split(captions.token_ids, captions.lengths.cumsum()[:-1])
        for image_index, token_ids in zip(captions.image_indices.tolist(), sequences, strict=True):
            caption = vocabulary.decode_tokens(token_ids[:-1].tolist())
            self.references[image_index].append(_tokenize_with_end(caption))
        lengths = [len(terms) for references in self.references.values() for terms in references]
        self.cider = Cider(self.references.values(), select_reward_sigma(lengths))

    def score_captions(self, image_index: int, captions: Iterable[str]) -> list[float]:
        return self.cider.score_captions(map(_tokenize_with_end, captions), self.references[image_index])


def _tokenize_with_end(caption: str) -> list[str]:
    return [*tokenize_terms(caption), "<end>"]


class SelfCriticalTrainer:
    def __init__(
        self, model: TrainedModel, corpus: Corpus, params: ReinforceParams, dtype: torch.dtype
    ) -> None:
        self.model = model
        self.image_table = corpus.images
        self.params = params
        self.dtype = dtype
        self.train_reward = CiderReward(corpus.train, model.vocabulary)
        self.val_reward = CiderReward(corpus.val, model.vocabulary)
        # Independent of the `decode` section, so that a change to that section does not repeat the training.
        max_length = max(24, 2 * round(model.vocabulary.length_mean))
        self.decode_params = DecodeParams(
            beam=10, length_norm="gaussian", power=1, rerank=0, max_length=max_length
        )

    def fit_member(self, member_index: int, seed: int, checkpoint: TrainingCheckpoint) -> History:
        """Train one member, and restore its best epoch on val. Epoch 0 evaluates the initial weights."""
        # With dropout, the samples and the gradients would come from different distributions.
        decoder = self.model.members[member_index].eval()
        optimizer = torch.optim.Adam(get_trainable_parameters(decoder), self.params.lr, fused=True)

        def run_epoch(epoch: int, chunk_runner: ChunkRunner) -> EpochMetrics:
            reward = self._train_epoch(decoder, optimizer, (seed, member_index, epoch), chunk_runner)
            greedy_cider = self._compute_val_cider(decoder, 1, chunk_runner)
            beam_cider = self._compute_val_cider(decoder, self.decode_params.beam, chunk_runner)
            log_message(
                f"reinforce: epoch {epoch}/{self.params.epochs}, reward {reward:.1f}; "
                f"on val, CIDEr {beam_cider:.1f} by beam search and {greedy_cider:.1f} by greedy search"
            )
            return {
                "reward": round(reward, 2),
                "val_greedy": round(greedy_cider, 2),
                "val_cider": round(beam_cider, 2),
            }

        epochs = range((self.params.epochs or 0) + 1)
        return run_epochs(
            decoder,
            [optimizer],
            run_epoch,
            epochs,
            get_cost=lambda metrics: -metrics["val_cider"],
            patience=len(epochs),
            checkpoint=checkpoint,
        )

    def _train_epoch(
        self, decoder: Decoder, optimizer: torch.optim.Adam, seeds: tuple[int, ...], chunk_runner: ChunkRunner
    ) -> float:
        """Return the mean reward of the samples. The last of `seeds` is the epoch.

        Epoch 0 does not update the weights, and measures the reward on an eighth of the images.
        """
        epoch = seeds[-1]
        shuffled_indices = seed_generators(*seeds).permutation(list(self.train_reward.references))
        batches = torch.from_numpy(shuffled_indices).split(self.params.images)
        if epoch == 0:
            batches = batches[: len(batches) // 8 + 1]

        def run_chunk(chunk_index: int) -> float:
            sampling_seed = int(seed_generators(*seeds, chunk_index).integers(2**32))
            samples, rewards = self._sample_captions(decoder, batches[chunk_index], sampling_seed)
            if epoch > 0:
                with use_deterministic_attention(self.image_table.device):
                    self._update_weights(decoder, optimizer, samples, rewards)
            advance_progress(len(rewards))
            return float(rewards.mean(1).sum())

        completed_count = len(chunk_runner.get_results("train"))
        remaining_image_count = sum(map(len, batches[completed_count:]))
        label = f"reinforce: epoch {epoch}/{self.params.epochs}"
        with track_progress(label, remaining_image_count, "images") as advance_progress:
            reward_sums = chunk_runner.run_chunks("train", run_chunk, len(batches))
        return 100 * sum(reward_sums) / sum(map(len, batches))

    def _sample_captions(
        self, decoder: Decoder, image_indices: Tensor, seed: int
    ) -> tuple[EncodedCaptions, np.ndarray]:
        """Return sampled captions of the images, and their rewards with shape (images, samples)."""
        vocabulary = self.model.vocabulary
        device = self.image_table.device
        overrides = {"temperature": self.params.temperature, "seed": seed}
        sampler = Sampler(vocabulary, self.decode_params.model_copy(update=overrides))
        with autocast(device, self.dtype):
            images = self.image_table.select_images(image_indices.to(device))
            samples_by_image = sampler(decoder, images, self.params.samples)
        rewards = []
        for image_index, samples in zip(image_indices.tolist(), samples_by_image, strict=True):
            captions = (vocabulary.decode_tokens(sample.token_ids) for sample in samples)
            rewards.append(self.train_reward.score_captions(image_index, captions))
        sequences = [sample.token_ids for samples in samples_by_image for sample in samples]
        sample_image_indices = image_indices.repeat_interleave(self.params.samples).tolist()
        return EncodedCaptions.pack_sequences(sequences, sample_image_indices), np.array(rewards)

    def _update_weights(
        self, decoder: Decoder, optimizer: torch.optim.Adam, samples: EncodedCaptions, rewards: np.ndarray
    ) -> None:
        samples_per_image = self.params.samples
        centered_rewards = (rewards - rewards.mean(1, keepdims=True)).ravel()
        advantages = centered_rewards * samples_per_image / (samples_per_image - 1) / len(samples)
        images, batch = pack_batch(self.image_table, samples, np.arange(len(samples)))
        # cuDNN's RNNs have no gradient in eval mode.
        with autocast(self.image_table.device, self.dtype), disable_cudnn():
            logits = decoder(images, batch) / self.params.temperature
        token_weights = torch.from_numpy(advantages[batch.caption_indices]).to(logits)[batch.sentence, None]
        loss = backpropagate_cross_entropy(logits, batch.targets, token_weights)
        if not math.isfinite(loss):
            raise UserError(
                "Self-critical training diverged",
                hint=t"Set {Parameter('reinforce.lr')} below {self.params.lr:g}.",
            )
        nn.utils.clip_grad_value_(get_trainable_parameters(decoder), GRADIENT_CLIP_VALUE)
        optimizer.step()
        optimizer.zero_grad()

    def _compute_val_cider(self, decoder: Decoder, beam_size: int, chunk_runner: ChunkRunner) -> float:
        chunks = torch.tensor(list(self.val_reward.references)).split(decoder.validation_chunk_size)
        decode_params = self.decode_params.model_copy(update={"beam": beam_size})
        generator = CaptionGenerator(
            dataclasses.replace(self.model, members=[decoder]), NoGuide(), decode_params
        )

        def run_chunk(chunk_index: int) -> float:
            image_indices = chunks[chunk_index]
            candidates_by_image = generator(self.image_table, image_indices)
            scores = []
            for image_index, candidates in zip(image_indices.tolist(), candidates_by_image, strict=True):
                caption = candidates[0].caption if candidates else ""
                scores += self.val_reward.score_captions(image_index, [caption])
            return float(sum(scores))

        score_sums = chunk_runner.run_chunks(f"val {beam_size}", run_chunk, len(chunks))
        return 100 * sum(score_sums) / len(self.val_reward.references)
