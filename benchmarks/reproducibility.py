"""Check that repeating, resuming and saving a training give bit-identical weights on this device."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Imported first, because it configures the process before torch loads.
from benchmarks.guidecap_jobs import DEVICE, create_model, create_trainer, load_config

# isort: split
import torch

from benchmarks.synthetic_data import BenchmarkData
from guidecap.decoders.trained import TrainedModel
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.chunks import ChunkRunner
from guidecap.training.self_critical import SelfCriticalTrainer

CAPTION_COUNT = 300


def train_model(
    data: BenchmarkData, decoder_name: str, checkpoint_path: Path, interrupted_epoch: int | None = None
) -> TrainedModel:
    trainer = create_trainer(data, decoder_name, "auto", caption_count=CAPTION_COUNT)
    train_epoch = trainer.train_epoch

    def train_or_interrupt(epoch: int, chunk_runner: ChunkRunner) -> float:
        if epoch == interrupted_epoch:
            raise InterruptedError
        return train_epoch(epoch, chunk_runner)

    vars(trainer)["train_epoch"] = train_or_interrupt
    with suppress(InterruptedError):
        trainer.fit_decoder(TrainingCheckpoint(checkpoint_path))
    return create_model(data, decoder_name, trainer)


def reinforce_model(data: BenchmarkData, decoder_name: str, checkpoint_path: Path) -> TrainedModel:
    trainer = create_trainer(data, decoder_name, "auto", caption_count=CAPTION_COUNT)
    params = load_config({"reinforce.epochs": 1}).reinforce
    model = create_model(data, decoder_name, trainer)
    self_critical_trainer = SelfCriticalTrainer(model, trainer.corpus, params, trainer.dtype)
    self_critical_trainer.fit_member(0, 0, TrainingCheckpoint(checkpoint_path))
    # Training may restore the initial weights if they score best, but the checkpoint has the updated ones.
    checkpoint_state = TrainingCheckpoint(checkpoint_path).load() or {}
    model.decoder.load_state_dict(checkpoint_state["parts"][0])
    return model


def generate_model_pairs(
    data: BenchmarkData, decoder_name: str, directory: Path
) -> Iterator[tuple[str, TrainedModel, TrainedModel]]:
    """Yield a description, and two models that must have identical weights."""
    expected = train_model(data, decoder_name, directory / "first")
    expected.save(directory)
    train_model(data, decoder_name, directory / "interrupted", interrupted_epoch=3)
    yield "a second training", expected, train_model(data, decoder_name, directory / "second")
    yield "a resumed training", expected, train_model(data, decoder_name, directory / "interrupted")
    yield "a saved and loaded model", expected, TrainedModel.load(directory, DEVICE)
    first_reinforced = reinforce_model(data, decoder_name, directory / "first-reinforced")
    second_reinforced = reinforce_model(data, decoder_name, directory / "second-reinforced")
    yield "a second self-critical training", first_reinforced, second_reinforced


def main(data: BenchmarkData, decoder_name: str) -> None:
    has_failed = False
    with tempfile.TemporaryDirectory() as directory:
        for description, expected, actual in generate_model_pairs(data, decoder_name, Path(directory)):
            expected_weights = expected.decoder.state_dict().values()
            actual_weights = actual.decoder.state_dict().values()
            is_identical = all(map(torch.equal, expected_weights, actual_weights, strict=True))
            has_failed |= not is_identical
            outcome = "identical" if is_identical else "DIFFERENT"
            print(f"  {decoder_name}: {description} has {outcome} weights", flush=True)
    sys.exit("Training on this device is not reproducible." if has_failed else 0)


if __name__ == "__main__":
    main(BenchmarkData(Path(sys.argv[1])), sys.argv[2])
