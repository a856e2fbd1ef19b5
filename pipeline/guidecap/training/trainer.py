"""Maximum-likelihood training (Jia et al., eq. 6) of any decoder."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.base import paths
from guidecap.base.errors import Parameter, UserError
from guidecap.base.progress import log_message, track_progress
from guidecap.compute import distributed
from guidecap.compute.device import autocast, find_dtype, use_deterministic_attention
from guidecap.compute.kernels import Dropout
from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Batch, Corpus, ImageInputs, ImageTable, pack_batch
from guidecap.decoders.interface import Decoder, Setup
from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.training.averaging import WeightAverage
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.chunks import ChunkRunner
from guidecap.training.content_score import compute_token_weights, has_clear_gain, score_tokens
from guidecap.training.epochs import EpochMetrics, History, run_epochs, seed_generators
from guidecap.training.loss import backpropagate_cross_entropy
from guidecap.training.monitor import TrainingMonitor
from guidecap.training.optimizers import create_optimizer, create_scheduler, get_trainable_parameters
from guidecap.training.params import TrainParams
from guidecap.training.settings import resolve_training_settings

DIVERGENCE_CHECK_INTERVAL = 25  # steps; each check synchronizes the host with a GPU
DIVERGENCE_LOSS_RATIO = 2.0  # relative to the initial loss, or to that of a uniform distribution if higher
MAX_FORWARD_CHECK_CAPTIONS = 8


def load_corpus(device: torch.device) -> Corpus:
    train = EncodedCaptions.load(paths.TEXT / "train.npz")
    val = EncodedCaptions.load(paths.TEXT / "val.npz")
    return Corpus(ImageTable.load(device), train, val, len(Vocabulary.load(paths.TEXT).tokens))


class Trainer:
    """Trains one decoder: the only member of a model, or the member `member_index` of an ensemble."""

    def __init__(
        self, corpus: Corpus, architecture: Architecture, params: TrainParams, member_index: int = 0
    ) -> None:
        self.corpus = corpus
        self.params = params
        self.member_index = member_index
        self.device = corpus.images.device
        self.learning_rate = params.lr or architecture.params.lr
        self.dtype = find_dtype(params.precision, self.device)
        self.settings = resolve_training_settings(corpus, architecture.model_class, params)
        self.decoder = self._create_decoder(architecture)
        is_averaged = self.settings.schedule == "averaged"
        self.weight_average = WeightAverage(get_trainable_parameters(self.decoder) if is_averaged else [])
        self.token_weights = compute_token_weights(corpus.train, corpus.vocabulary_size)

        self.sample_indices = np.arange(min(self.settings.batch, len(corpus.train)))
        stride = math.ceil(len(self.sample_indices) / MAX_FORWARD_CHECK_CAPTIONS)
        images, batch = pack_batch(corpus.images, corpus.train, self.sample_indices[::stride])
        _check_forward_matches_step(self.decoder, images, batch)
        initial_loss = self.compute_metrics(corpus.train, self.sample_indices)["loss"]
        self.max_loss = DIVERGENCE_LOSS_RATIO * max(initial_loss, math.log(corpus.vocabulary_size))

        self.optimizer = create_optimizer(self.decoder, self.learning_rate, params)
        step_count = max(self.settings.epochs, 1) * math.ceil(len(corpus.train) / self.settings.batch)
        self.scheduler = create_scheduler(self.optimizer, step_count, self.settings.schedule)
        self.chunk_token_counts: list[int] = []  # of the current epoch
        self.training_module: nn.Module = self.decoder
        if distributed.is_initialized():
            self.training_module = nn.parallel.DistributedDataParallel(self.decoder, broadcast_buffers=False)

    def _create_decoder(self, architecture: Architecture) -> Decoder:
        """Initialize a decoder on the CPU, so that a seed gives the same weights on every device."""
        seed_generators(self.params.seed, self.member_index, 0)
        decoder = architecture.build_decoder(self.corpus.sizes)
        setup = Setup(
            corpus=self.corpus,
            dropout=decoder.default_dropout if self.params.dropout is None else self.params.dropout,
            init_range=self.params.init_range,
            standardise=self.params.standardise,
            guide_scale=self.settings.guide_scale,
            shared_masks=self.settings.shared_masks,
        )
        with torch.no_grad():
            decoder.initialise(setup)
        return decoder.to(self.device)

    @property
    def batches_by_image(self) -> bool:
        """Whether the captions of an image go into one batch, to share the computation on its grid."""
        return self.corpus.images.grids is not None

    def fit_decoder(self, checkpoint: TrainingCheckpoint, monitor: TrainingMonitor | None = None) -> History:
        """Train and return the history. With 0 epochs, its only row evaluates the initial weights."""

        def update_monitor(history: History, chunk_runner: ChunkRunner) -> None:
            if not monitor:
                return
            token_counts = self.chunk_token_counts
            fractional_epochs = np.cumsum(token_counts) / sum(token_counts) + len(history)
            chunks = zip(fractional_epochs, chunk_runner.get_results("train"), token_counts, strict=False)
            losses = [(epoch, loss_sum / token_count) for epoch, loss_sum, token_count in chunks]
            monitor.write_progress(self.decoder, history, losses)

        epoch_count = self.settings.epochs
        return run_epochs(
            self.decoder,
            [self.optimizer, self.scheduler, self.weight_average],
            self._run_epoch,
            epochs=range(min(1, epoch_count), epoch_count * self.settings.max_epoch_factor + 1),
            get_cost=self.get_cost,
            patience=self.settings.patience,
            checkpoint=checkpoint,
            on_save=update_monitor,
            should_continue=lambda history: len(history) < epoch_count or has_clear_gain(history),
            use_evaluated_weights=self.weight_average.use_averages,
        )

    def get_cost(self, metrics: EpochMetrics) -> float:
        """Return the value by which the best epoch is the lowest."""
        return -metrics["val_content"] if self.settings.selects_by_content else metrics["val_loss"]

    def _format_epoch(self, epoch: int) -> str:
        return f"train: epoch {epoch}/{max(epoch, self.settings.epochs)}"

    def _run_epoch(self, epoch: int, chunk_runner: ChunkRunner) -> EpochMetrics:
        start_time = time.monotonic()
        if epoch > 0:
            train_loss = self.train_epoch(epoch, chunk_runner)
        else:
            train_loss = self.compute_metrics(self.corpus.train, self.sample_indices)["loss"]
        val = self.corpus.val
        val_indices = np.argsort(val.image_indices if self.batches_by_image else val.lengths, stable=True)
        val_metrics = self.compute_metrics(val, val_indices, chunk_runner)
        val_loss = val_metrics["loss"]
        if not math.isfinite(val_loss) or (epoch == 1 and val_loss > self.max_loss):
            raise self._create_divergence_error(val_loss, epoch)
        content_text = f"content score {val_metrics['content']:.3f}, " if "content" in val_metrics else ""
        log_message(
            f"{self._format_epoch(epoch)}, loss {train_loss:.3f}, on val {val_loss:.3f}, {content_text}"
            f"{time.monotonic() - start_time:.1f} s"
        )
        rounded_metrics = {f"val_{name}": round(value, 4) for name, value in val_metrics.items()}
        return {"train_loss": round(train_loss, 4)} | rounded_metrics

    def train_epoch(self, epoch: int, chunk_runner: ChunkRunner | None = None) -> float:
        """Run one pass over the training split, and return its mean loss per token."""
        train = self.corpus.train
        chunk_runner = chunk_runner or ChunkRunner()
        seeds = (self.params.seed, self.member_index, epoch)
        rng = seed_generators(*seeds)
        caption_indices = rng.permutation(len(train))
        if self.batches_by_image:
            image_ranks = rng.permutation(train.image_indices.max() + 1)
            caption_indices = np.argsort(image_ranks[train.image_indices], stable=True)
        chunks = self._split_into_chunks(caption_indices)
        self.chunk_token_counts = [int(train.lengths[np.concatenate(chunk)].sum()) for chunk in chunks]

        def run_chunk(chunk_index: int) -> float:
            rank = distributed.get_rank()  # all ranks have the same batches, but different dropout masks
            dropout_rng = seed_generators(*seeds, rank, chunk_index) if rank or chunk_index else rng
            for module in self.decoder.train().modules():
                if isinstance(module, Dropout):
                    module.rng = dropout_rng
            with use_deterministic_attention(self.device):
                return self._train_chunk(chunks[chunk_index], epoch, advance_progress)

        completed_count = len(chunk_runner.get_results("train"))
        remaining_caption_count = sum(len(batch) for chunk in chunks[completed_count:] for batch in chunk)
        label = self._format_epoch(epoch)
        with track_progress(label, remaining_caption_count, "captions") as advance_progress:
            loss_sums = chunk_runner.run_chunks("train", run_chunk, len(chunks))
        return sum(loss_sums) / int(train.lengths.sum())

    def _train_chunk(
        self, batches: list[np.ndarray], epoch: int, advance_progress: Callable[[int], None]
    ) -> float:
        """Run one optimizer step for each array of caption indices in `batches`. Return the summed loss."""
        train = self.corpus.train
        losses = []
        token_counts = []
        for step_index, caption_indices in enumerate(batches):
            logits, targets, has_shard = self._compute_logits(self.training_module, train, caption_indices)
            # DistributedDataParallel averages the gradients over the processes.
            weight = has_shard * distributed.get_world_size() / len(caption_indices)
            loss = backpropagate_cross_entropy(logits, targets, weight, self.settings.label_smoothing)
            losses.append(has_shard * loss)
            token_counts.append(train.lengths[caption_indices].sum())
            nn.utils.clip_grad_value_(get_trainable_parameters(self.decoder), self.params.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.weight_average.add_step()
            remaining_step_count = len(batches) - step_index - 1
            if remaining_step_count % DIVERGENCE_CHECK_INTERVAL == 0:
                recent_steps = slice(-DIVERGENCE_CHECK_INTERVAL, None)
                recent_loss = _sum_losses(losses[recent_steps]) / sum(token_counts[recent_steps])
                if not recent_loss <= self.max_loss:  # also true for NaN
                    raise self._create_divergence_error(recent_loss, epoch)
            advance_progress(len(caption_indices))
        return _sum_losses(losses)

    @torch.no_grad()
    def compute_metrics(
        self, captions: EncodedCaptions, caption_indices: np.ndarray, chunk_runner: ChunkRunner | None = None
    ) -> dict[str, float]:
        """Return the mean negative log-likelihood per token at `caption_indices` as "loss", in eval mode.

        The result also has "content", the content score, if that selects the epoch.
        """
        chunks = self._split_into_chunks(caption_indices)
        token_weights = torch.from_numpy(self.token_weights).to(self.device)

        def compute_batch_sums(batch_indices: np.ndarray) -> list[Tensor]:
            """Return the sum of the losses, then those of the weighted token scores and of their weights."""
            logits, targets, has_shard = self._compute_logits(self.decoder.eval(), captions, batch_indices)
            sums = [F.cross_entropy(logits.float(), targets, reduction="sum")]
            if self.settings.selects_by_content:
                weights = token_weights[targets]
                sums += [(weights * score_tokens(logits, targets)).sum(), weights.sum()]
            return [has_shard * value for value in sums]

        def run_chunk(chunk_index: int) -> list[float]:
            with self.weight_average.use_averages():  # a checkpoint between chunks must not hold the averages
                batch_sums = list(map(compute_batch_sums, chunks[chunk_index]))
            return [_sum_losses(list(values)) for values in zip(*batch_sums, strict=True)]

        chunk_runner = chunk_runner or ChunkRunner()
        chunk_sums = chunk_runner.run_chunks("val", run_chunk, len(chunks))
        loss_sum, *content_sums = map(sum, zip(*chunk_sums, strict=True))
        metrics = {"loss": loss_sum / int(captions.lengths[caption_indices].sum())}
        if content_sums:
            score_sum, weight_sum = content_sums
            metrics["content"] = score_sum / weight_sum
        return metrics

    def _split_into_chunks(self, caption_indices: np.ndarray) -> list[list[np.ndarray]]:
        """Return a list of chunks. A chunk is a list of batches, and a batch an array of caption indices."""
        batch_size = self.settings.batch
        chunk_steps = self.settings.chunk_steps
        batches = np.split(caption_indices, range(batch_size, len(caption_indices), batch_size))
        return [batches[start : start + chunk_steps] for start in range(0, len(batches), chunk_steps)]

    def _compute_logits(
        self, module: nn.Module, captions: EncodedCaptions, caption_indices: np.ndarray
    ) -> tuple[Tensor, Tensor, bool]:
        """Return the logits and targets of this process's shard of a batch, and whether it has a shard.

        A process without one computes a placeholder caption, so that it joins every collective operation.
        """
        rank = distributed.get_rank()
        world_size = distributed.get_world_size()
        if self.batches_by_image:
            shard = np.array_split(caption_indices, world_size)[rank]
        else:
            shard = caption_indices[rank::world_size]
        has_shard = len(shard) > 0
        images, batch = pack_batch(self.corpus.images, captions, shard if has_shard else caption_indices[:1])
        with autocast(self.device, self.dtype):
            return module(images, batch), batch.targets, has_shard

    def _create_divergence_error(self, loss: float, epoch: int) -> UserError:
        return UserError(
            f"Training diverged in epoch {epoch}: the loss reached {loss:.3g} per token",
            hint=t"Set {Parameter('train.lr')} below {self.learning_rate:g}. No model was saved.",
        )


def _sum_losses(losses: list[Tensor]) -> float:
    """Return the sum of `losses` over all processes."""
    return float(distributed.sum_across_processes(torch.stack(losses).sum()))


@torch.no_grad()
def _check_forward_matches_step(decoder: Decoder, images: ImageInputs, batch: Batch) -> None:
    """Raise `UserError` if `forward`, which training runs, differs from `step`, which search runs."""
    forward_logits = decoder.eval()(images, batch)
    step_logits = Decoder.forward(decoder, images, batch)
    tolerance = 1e-2 * (forward_logits - forward_logits.mean(0)).norm() + 1e-4
    if forward_logits.shape != step_logits.shape or (forward_logits - step_logits).norm() > tolerance:
        raise UserError(
            "The decoder's `forward` and `step` give different logits in eval mode",
            hint="Make them agree, or delete `forward`, and training will run `step`.",
        )
