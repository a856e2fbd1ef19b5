"""Self-critical training."""

import pytest
import torch

from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.params import ReinforceParams
from guidecap.training.self_critical import CiderReward, SelfCriticalTrainer
from tests.decoders import factories

ARCHITECTURE = factories.create_architecture("lstm", hidden=32)


def create_initial_model():
    return factories.create_model(ARCHITECTURE, vocabulary_size=8, weight_std=0.2, length_statistics=(5, 1))


def fit_model(checkpoint_directory, dtype=torch.float32):
    """Return the trained model and its history."""
    model = create_initial_model()
    params = ReinforceParams(epochs=5, lr=0.01, samples=5, images=30)
    trainer = SelfCriticalTrainer(model, factories.create_corpus(ARCHITECTURE), params, dtype)
    return model, trainer.fit_member(0, 0, TrainingCheckpoint(checkpoint_directory / "checkpoint"))


def test_reward_includes_end_token():
    references = EncodedCaptions.pack_sequences([[1, 2, 3], [4, 5]], [0, 1])
    reward = CiderReward(references, Vocabulary(list("_abcde"), 3, 1))
    suffix_reward, prefix_reward = reward.score_captions(0, ["b c", "a b"])
    assert suffix_reward > prefix_reward


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_increases_reward(tmp_path, dtype):
    _, history = fit_model(tmp_path, dtype)
    for metric_name in "reward", "val_greedy", "val_cider":
        assert history[-1][metric_name] > 1.5 * history[0][metric_name]


def test_initial_weights_are_restored_if_no_epoch_improves(tmp_path, monkeypatch):
    # For each epoch, the greedy score and then the beam search score, which selects the epoch.
    scores = iter([50, 50, 10, 10, 20, 20, 30, 30, 60, 40, 50, 50])
    monkeypatch.setattr(SelfCriticalTrainer, "_compute_val_cider", lambda *_: next(scores))
    model, _ = fit_model(tmp_path)
    initial_weights = create_initial_model().decoder.state_dict()
    torch.testing.assert_close(model.decoder.state_dict(), initial_weights, atol=0, rtol=0)
