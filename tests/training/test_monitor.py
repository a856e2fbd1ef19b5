"""The loss curves and sample captions that are written during training."""

import pytest
import torch

from guidecap.base import paths
from guidecap.images.hdf5 import FeatureOrigin, write_features
from guidecap.text.corpus import Vocabulary
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.monitor import TrainingMonitor
from tests.training.factories import create_trainer

OUTPUT_FILES = ["plots/train_loss.csv", "plots/val_loss.csv", "captions.txt"]


@pytest.mark.parametrize("name", ["emb-glstm", "smolvlm"])
def test_monitor_reports_within_epoch_and_does_not_change_training(name, tmp_path, monkeypatch):
    reference_trainer = create_trainer(name, lr=0.002, epochs=2)
    monitored_trainer = create_trainer(name, lr=0.002, epochs=2)
    for trainer in reference_trainer, monitored_trainer:
        trainer.settings = trainer.settings._replace(chunk_steps=8)
    history = reference_trainer.fit_decoder(TrainingCheckpoint(tmp_path / "reference"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("guidecap.training.chunks.SAVE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr("guidecap.training.monitor.CAPTION_INTERVAL_FACTOR", 0)
    corpus = monitored_trainer.corpus
    features = corpus.images.features.numpy()
    image_ids = [f"{index}.jpg" for index in range(len(features))]
    paths.OUT.mkdir(parents=True)
    write_features(paths.FEATURES, image_ids, features, FeatureOrigin("", "", "", False))
    vocabulary = Vocabulary([f"w{token_id}" for token_id in range(1000)], 3, 1, max_length=5)
    monitor = TrainingMonitor(corpus, vocabulary)
    snapshots = []

    def record_snapshot(*arguments):
        TrainingMonitor.write_progress(monitor, *arguments)
        output_directory = paths.MONITOR / "workspace"
        snapshots.append([(output_directory / path).read_text().splitlines() for path in OUTPUT_FILES])

    monitor.write_progress = record_snapshot
    assert monitored_trainer.fit_decoder(TrainingCheckpoint(tmp_path / "monitored"), monitor) == history
    expected_weights = reference_trainer.decoder.state_dict()
    torch.testing.assert_close(monitored_trainer.decoder.state_dict(), expected_weights, atol=0, rtol=0)

    train_lines, val_lines, caption_lines = snapshots[0]
    assert float(train_lines[1].split(",")[0]) == pytest.approx(8 / 15, abs=0.05)
    assert val_lines == ["epoch,val_loss"]
    assert caption_lines[2] == f"{corpus.val.image_indices.min()}.jpg"
    assert len(caption_lines) == 1 + 4 * 4
    _, final_val_lines, _ = snapshots[-1]
    assert final_val_lines[1:] == [f"{metrics['epoch']},{metrics['val_loss']:.4f}" for metrics in history]
