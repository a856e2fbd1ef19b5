"""The keys of a stage's checkpoint directories."""

import pytest

from guidecap.runner.stage_inputs import StageInputs
from stages.run import LENGTH_PARAMETERS


@pytest.mark.parametrize(
    ("train_section", "text", "is_extension"),
    [
        ("{epochs: 5, patience: 3, lr: 1}", "a", True),
        ("{epochs: 5, patience: 3, lr: 2}", "a", False),
        ("{epochs: 5, patience: 3, lr: 1}", "b", False),
    ],
)
def test_extendable_key_ignores_only_the_training_length(
    train_section, text, is_extension, tmp_path, monkeypatch
):
    def create_inputs(train_section, text):
        (tmp_path / "dvc.yaml").write_text("stages: {train: {params: [train], deps: [text.txt]}}")
        (tmp_path / "params.yaml").write_text(f"train: {train_section}")
        (tmp_path / "text.txt").write_text(text)
        return StageInputs("train")

    monkeypatch.chdir(tmp_path)
    first = create_inputs("{epochs: null, patience: null, lr: 1}", "a")
    second = create_inputs(train_section, text)
    assert first.compute_digest() != second.compute_digest()
    assert (
        first.compute_digest(LENGTH_PARAMETERS) == second.compute_digest(LENGTH_PARAMETERS)
    ) == is_extension
