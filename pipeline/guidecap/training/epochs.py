"""The loop over epochs: early stopping, selection of the best weights, and resuming from a checkpoint."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from guidecap.base.progress import log_message
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.chunks import ChunkRunner

type EpochMetrics = dict[str, float]
type History = list[EpochMetrics]


def seed_generators(*seeds: int) -> np.random.Generator:
    """Seed torch's generator from `seeds`, and return a NumPy generator that is seeded from them.

    Every chunk calls this, so a checkpoint needs no generator state.
    """
    rng = np.random.default_rng(seeds)
    torch.manual_seed(int(rng.integers(2**62)))
    return rng


def run_epochs(
    model: nn.Module,
    stateful_objects: Sequence[Any],
    run_epoch: Callable[[int, ChunkRunner], EpochMetrics],
    epochs: range,
    get_cost: Callable[[EpochMetrics], float],
    patience: int,
    checkpoint: TrainingCheckpoint,
    on_save: Callable[[History, ChunkRunner], None] = lambda history, chunk_runner: None,
    should_continue: Callable[[History], bool] = lambda history: True,
    use_evaluated_weights: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> History:
    """Run the remaining `epochs`, then load the weights of the epoch with the lowest cost into `model`.

    `stateful_objects` are the optimizer and any other object whose `state_dict` is needed to resume.
    `checkpoint` may come from a run with another stopping rule, whose common epochs must equal this run's.
    Within `use_evaluated_weights()`, `model` has the weights that an epoch's metrics describe.
    """
    components = [model, *stateful_objects]
    history: History = []
    best_weights: dict[str, Any] = {}

    def save_checkpoint() -> None:
        checkpoint.save(
            {
                "parts": [component.state_dict() for component in components],
                "best": best_weights,
                "history": history,
                "legs": chunk_runner.results_by_phase,
            }
        )
        on_save(history, chunk_runner)

    def count_epochs_since_best(rows: History) -> int:
        return len(rows) - 1 - int(np.argmin(list(map(get_cost, rows))))

    def is_finished(rows: History) -> bool:
        if not rows:
            return False
        return (
            len(rows) == len(epochs) or count_epochs_since_best(rows) >= patience or not should_continue(rows)
        )

    chunk_runner = ChunkRunner(save_checkpoint)
    if saved_state := checkpoint.load():
        saved_history = saved_state["history"]
        prefixes = (saved_history[:length] for length in range(len(saved_history)))
        shared_history = next(filter(is_finished, prefixes), saved_history)
        # Only the best epoch's weights are saved, so a run that stops before that epoch starts again.
        if not saved_history or min(saved_history, key=get_cost) in shared_history:
            best_weights = saved_state["best"]
            history = shared_history
            chunk_runner.results_by_phase = saved_state["legs"]
            for component, state_dict in zip(components, saved_state["parts"], strict=True):
                component.load_state_dict(state_dict)
            if chunk_runner.results_by_phase and not is_finished(history):
                log_message(f"Resuming in epoch {epochs[len(history)]}.")
            else:
                log_message(f"Resuming after epoch {history[-1]['epoch']}.")

    while not is_finished(history):
        epoch = epochs[len(history)]
        history.append({"epoch": epoch} | run_epoch(epoch, chunk_runner))
        if count_epochs_since_best(history) == 0:
            with use_evaluated_weights():
                best_weights = copy.deepcopy(model.state_dict())
        chunk_runner.results_by_phase = {}
        save_checkpoint()
    if len(history) < len(epochs) and count_epochs_since_best(history) >= patience:
        log_message(f"Stopping early: no improvement on val in {patience} epochs.")
    model.load_state_dict(best_weights)
    return history
