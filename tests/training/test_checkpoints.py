"""Checkpoint files, and resuming an interrupted training from them."""

from unittest.mock import Mock

import pytest
import torch

from guidecap.training.checkpoints import TrainingCheckpoint
from tests.training.factories import create_trainer

BATCH_COUNT = 2 * (15 + 3)  # two epochs of training and val batches


@pytest.mark.parametrize(
    "overrides",
    [{}, {"optimizer": "rmsprop", "schedule": "constant"}, {"decoder_name": "attention"}],
    ids=str,
)
def test_resumed_training_matches_uninterrupted_training(overrides, tmp_path):
    reference_trainer = create_trainer(lr=0.002, **overrides)
    expected_history = reference_trainer.fit_decoder(TrainingCheckpoint(tmp_path / "reference"))
    checkpoint = TrainingCheckpoint(tmp_path / "interrupted")
    interrupted_trainer = create_trainer(lr=0.002, **overrides)
    train_epoch = interrupted_trainer.train_epoch

    def interrupt_third_epoch(epoch, chunk_runner):
        loss = train_epoch(epoch, chunk_runner)
        if epoch == 3:
            raise KeyboardInterrupt
        return loss

    interrupted_trainer.train_epoch = interrupt_third_epoch
    with pytest.raises(KeyboardInterrupt):
        interrupted_trainer.fit_decoder(checkpoint)

    resumed_trainer = create_trainer(lr=0.002, **overrides)
    resumed_trainer.train_epoch = Mock(wraps=resumed_trainer.train_epoch)
    assert resumed_trainer.fit_decoder(checkpoint) == expected_history
    assert [call.args[0] for call in resumed_trainer.train_epoch.call_args_list] == [3, 4]
    expected_weights = reference_trainer.decoder.state_dict()
    torch.testing.assert_close(resumed_trainer.decoder.state_dict(), expected_weights, atol=0, rtol=0)


@pytest.mark.parametrize("completed_count", [7, 17, 25], ids=["training", "validation", "second epoch"])
@pytest.mark.parametrize("name", ["emb-glstm", "attention", "smolvlm"])
def test_epoch_resumes_after_last_completed_chunk(name, completed_count, tmp_path, monkeypatch):
    def run_training(checkpoint_name, max_batch_count=None):
        """Return the history, the weights and the number of batches that ran."""
        trainer = create_trainer(name, lr=0.002, epochs=2)
        trainer.settings = trainer.settings._replace(chunk_steps=1)
        compute_logits = trainer._compute_logits
        batch_count = 0

        def count_batch(*arguments):
            nonlocal batch_count
            if batch_count == max_batch_count:
                raise KeyboardInterrupt
            batch_count += 1
            return compute_logits(*arguments)

        trainer._compute_logits = count_batch
        history = trainer.fit_decoder(TrainingCheckpoint(tmp_path / checkpoint_name))
        return history, trainer.decoder.state_dict(), batch_count

    expected_history, expected_weights, _ = run_training("reference")
    with monkeypatch.context() as patch:
        patch.setattr("guidecap.training.chunks.SAVE_INTERVAL_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            run_training("interrupted", max_batch_count=completed_count)
    history, weights, resumed_count = run_training("interrupted")
    assert history == expected_history
    assert resumed_count == BATCH_COUNT - completed_count
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[:-10],
        lambda content: content.replace(b"\x80\x3f", b"\0\0", 8),
        lambda content: b"",
    ],
    ids=["truncated", "modified", "empty"],
)
def test_corrupt_checkpoint_is_ignored(corrupt_content, tmp_path):
    checkpoint = TrainingCheckpoint(tmp_path / "checkpoint")
    checkpoint.save({"weight": torch.ones(100)})
    checkpoint.path.write_bytes(corrupt_content(checkpoint.path.read_bytes()))
    assert checkpoint.load() is None


def test_loaded_checkpoint_is_not_memory_mapped(tmp_path):
    checkpoint = TrainingCheckpoint(tmp_path / "checkpoint")
    checkpoint.save({"weight": torch.ones(10_000)})
    state = checkpoint.load()
    with checkpoint.path.open("r+b") as stream:
        stream.write(bytes(40_000))
    assert state["weight"].all()
