"""Weight averaging, the content score, and extending a finished training from its checkpoint."""

import os
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from guidecap.text.corpus import EncodedCaptions
from guidecap.training.averaging import WeightAverage
from guidecap.training.checkpoints import MAX_EXTENDABLE_RUN_COUNT, TrainingCheckpoint, prune_extendable_runs
from guidecap.training.content_score import compute_token_weights, score_tokens
from tests.training.factories import create_trainer


def run_training(checkpoint_path, decoder_name="emb-glstm", **overrides):
    """Return the history, the weights, and the epochs that were trained."""
    trainer = create_trainer(decoder_name, **{"schedule": "averaged", "batch": 100} | overrides)
    trainer.train_epoch = Mock(wraps=trainer.train_epoch)
    history = trainer.fit_decoder(TrainingCheckpoint(checkpoint_path))
    return (
        history,
        trainer.decoder.state_dict(),
        [call.args[0] for call in trainer.train_epoch.call_args_list],
    )


@pytest.mark.parametrize(
    ("first_overrides", "overrides", "expected_epochs"),
    [
        ({"epochs": 1}, {"epochs": 3, "decoder_name": "smolvlm"}, [2, 3]),
        ({"epochs": 2}, {"epochs": 4}, [3, 4]),
        ({"epochs": 2}, {"epochs": 4, "schedule": "constant"}, [3, 4]),
        ({"epochs": 2}, {"epochs": 2}, []),
        ({"epochs": 4}, {"epochs": 2}, [1, 2]),
    ],
    ids=str,
)
def test_changed_epoch_count_gives_result_of_cold_run(first_overrides, overrides, expected_epochs, tmp_path):
    expected_history, expected_weights, _ = run_training(tmp_path / "cold", **overrides)
    run_training(tmp_path / "shared", **overrides | first_overrides)
    history, weights, epochs = run_training(tmp_path / "shared", **overrides)
    assert epochs == expected_epochs
    assert history == expected_history
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)


def test_kept_weights_are_those_that_were_validated(tmp_path):
    trainer = create_trainer(schedule="averaged", epochs=2)
    history = trainer.fit_decoder(TrainingCheckpoint(tmp_path / "checkpoint"))
    unaveraged_trainer = create_trainer(schedule="constant")
    unaveraged_trainer.decoder.load_state_dict(trainer.decoder.state_dict())
    metrics = unaveraged_trainer.compute_metrics(trainer.corpus.val, np.arange(60))
    assert metrics["loss"] == pytest.approx(min(row["val_loss"] for row in history), abs=1e-4)


@pytest.mark.parametrize(
    ("scores", "overrides", "expected_count", "expected_best"),
    [
        ([0.2, 0.21, 0.5], {}, 2, 2),
        ([0.2, 0.3, 0.4, 0.41, 0.6], {}, 4, 4),
        ([0.1, 0.3, 0.2, 0.6], {}, 3, 2),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7], {}, 6, 6),
        ([0.2, 0.3, 0.4], {"epochs": 2}, 2, 2),
        ([0.2, 0.3, 0.4], {"schedule": "one-cycle"}, 2, 2),
    ],
)
def test_default_fine_tuning_continues_while_content_score_gains_clearly(
    scores, overrides, expected_count, expected_best, tmp_path
):
    trainer = create_trainer("smolvlm", **{"epochs": None, "batch": 4, "schedule": None} | overrides)
    trainer._run_epoch = lambda epoch, _: {"val_loss": epoch, "val_content": scores[epoch - 1]}
    history = trainer.fit_decoder(TrainingCheckpoint(tmp_path / "checkpoint"))
    assert len(history) == expected_count
    assert min(history, key=trainer.get_cost)["epoch"] == expected_best


def test_average_weights_each_step_by_its_rising_factorial():
    parameter = torch.nn.Parameter(torch.tensor(100.0))
    average = WeightAverage([parameter])
    steps = np.arange(1, 21)
    for step in steps:
        parameter.data.fill_(step**0.5)
        average.add_step()
    with average.use_averages():
        expected = np.average(steps**0.5, weights=steps * (steps + 1) * (steps + 2))
        assert parameter.item() == pytest.approx(expected)
    assert parameter.item() == pytest.approx(20**0.5)


def test_content_score_is_bounded_and_ignores_common_tokens():
    logits = 100 * torch.eye(1000)[[1, 2, 1]] * torch.tensor([[1], [1], [0]])
    assert score_tokens(logits, torch.tensor([1, 1, 1])).tolist() == pytest.approx([1, -1, 0.001])
    captions = EncodedCaptions.pack_sequences([[1, 1, 2 + index % 10] for index in range(100)], range(100))
    weights = compute_token_weights(captions, 13)
    assert 0 < 100 * weights[1] < weights[2] < weights[12]


def test_only_recent_extendable_runs_keep_checkpoints(tmp_path):
    for index in range(7):
        TrainingCheckpoint(tmp_path / str(index) / "0.checkpoint").save({})
        os.utime(tmp_path / str(index), (index, index))
    prune_extendable_runs(tmp_path / "0")
    kept_indices = sorted(int(path.parent.name) for path in tmp_path.glob("*/*.checkpoint"))
    assert kept_indices == [0, *range(8 - MAX_EXTENDABLE_RUN_COUNT, 7)]
