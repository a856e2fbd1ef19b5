"""A change reruns exactly what depends on it."""

import shutil

import pytest

from guidecap.text.corpus import EncodedCaptions
from tests.defaults import REPOSITORY_ROOT
from tests.project import draw_shape, parse_embedded_image_count, parse_executed_stages

STAGES_FROM_DECODE = {"decode", "score", "report", "export"}
STAGES_FROM_TRAIN = {"train", "reinforce"} | STAGES_FROM_DECODE


def reproduce_pipeline(project, overrides=()):
    """Apply the parameter overrides, run `dvc repro`, and return the executed stages."""
    project.set_params(dict(overrides))
    return parse_executed_stages(project.run_dvc("repro"))


def test_touch_and_bytecode_compilation_rerun_nothing(project):
    for file in project.directory.glob("[!.]*/**/*"):
        if file.is_file():
            file.touch()
    project.run_command("python", "-m", "compileall", "-q", "pipeline", "stages")  # creates __pycache__
    assert "Running stage" not in project.run_dvc("repro")
    assert "up to date" in project.run_dvc("status")


def test_unselected_decoder_block_reruns_nothing(project):
    assert not reproduce_pipeline(project, {"decoders.lstm.hidden": 9, "decoders.gated-rnn.depth": 3})


def test_decode_parameter_does_not_rerun_training(project):
    assert (
        {"decode", "score", "export"}
        <= reproduce_pipeline(project, {"decode.max_length": 1})
        <= STAGES_FROM_DECODE
    )


@pytest.mark.slow
def test_keywords_rerun_only_scoring_and_its_dependents(project):
    stages = reproduce_pipeline(project, {"score.keywords": ["red", ["circle", "disc"]]})
    assert stages == {"score", "report", "export"}


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{"train.seed": 1}, {"decoders.ret-glstm.hidden": 8}])
def test_training_parameter_does_not_rerun_upstream_stages(project, overrides):
    assert {"train", "decode"} <= reproduce_pipeline(project, overrides) <= STAGES_FROM_TRAIN


def test_previously_trained_decoder_is_restored_from_run_cache(project):
    assert (
        {"guide", "train"}
        <= reproduce_pipeline(project, {"decoder": "gated-rnn"})
        <= {"guide"} | STAGES_FROM_TRAIN
    )
    assert not reproduce_pipeline(project, {"decoder": "ret-glstm"})
    assert project.run_command("git", "diff", "metrics") == ""


@pytest.mark.slow
@pytest.mark.parametrize("decoder", ["lstm", "img-glstm", "gated-rnn"])
def test_cca_parameters_do_not_retrain_decoder_without_cca_guide(project, decoder):
    reproduce_pipeline(project, {"decoder": decoder})
    stages = reproduce_pipeline(project, {"cca.dim": 2, "bow.size": 7, "retrieve.top": 2})
    assert stages - {"report"} == {"bow", "cca", "retrieve", "guide"}


@pytest.mark.slow
def test_emb_glstm_depends_on_cca_but_not_retrieval(project):
    reproduce_pipeline(project, {"decoder": "emb-glstm"})
    assert reproduce_pipeline(project, {"retrieve.top": 2}) == {"retrieve", "guide", "report"}
    assert {"cca", "train", "export"} <= reproduce_pipeline(project, {"cca.power": 1})


@pytest.mark.slow
def test_ret_glstm_depends_on_retrieval(project):
    assert (
        {"retrieve", "train"}
        <= reproduce_pipeline(project, {"retrieve.top": 2})
        <= {"retrieve", "guide"} | STAGES_FROM_TRAIN
    )


@pytest.mark.slow
def test_vocabulary_change_reruns_only_text_and_decoder_stages(project):
    assert (
        {"text", "train"} <= reproduce_pipeline(project, {"text.merges": 20}) <= {"text"} | STAGES_FROM_TRAIN
    )


@pytest.mark.slow
def test_duplicate_caption_of_an_image_is_trained_on_once(project):
    def count_train_captions(distinct):
        project.set_params({"text.distinct": distinct})
        project.run_dvc("repro", "text")
        return len(EncodedCaptions.load(project / "data/out/text/train.npz"))

    rows = project.read_captions()
    project.write_captions(rows + rows[1:4])  # other images have these captions too, and keep them
    assert (count_train_captions(distinct=True), count_train_captions(distinct=False)) == (48, 51)


@pytest.mark.slow
def test_backbone_embeds_each_image_once(project):
    def reproduce_features():
        return project.run_dvc("repro", "features")

    rows = project.read_captions()
    rows[1][2] = "A corrected caption."
    project.write_captions(rows)
    assert parse_executed_stages(reproduce_features()) == {"dataset"}

    swapped_splits = {"val": "test", "test": "val"}
    project.write_captions([[name, swapped_splits.get(split, split), text] for name, split, text in rows])
    assert parse_executed_stages(reproduce_features()) == {"dataset"}

    project.add_images(range(40, 45))
    for index in range(5):
        draw_shape(project / f"photos/{index}.png", 48 + index)
    assert parse_embedded_image_count(reproduce_features()) == 10

    features = (project / "data/out/features.h5").read_bytes()
    project.set_params({"dataset.path": str((project / "photos").rename(project.directory.parent / "moved"))})
    output = reproduce_features()
    assert "features" in parse_executed_stages(output)
    assert parse_embedded_image_count(output) == 0
    assert (project / "data/out/features.h5").read_bytes() == features


def test_scoring_reporting_and_cli_edits_rerun_only_importing_stages(project):
    for package_name in "scoring", "reporting", "cli":
        for file in (project / "pipeline/guidecap" / package_name).glob("*.py"):
            project.append_text(file)
    # CIDEr is the reward of reinforce, and the keyword guide reranks by it. A captioner computes confidences.
    assert reproduce_pipeline(project) == {"guide", "reinforce", "decode", "score", "report", "export"}


def test_comments_editor_files_and_other_decoders_rerun_nothing(project):
    for file in project.directory.glob("[ps]*/**/*.py"):
        project.append_text(file, "# a new comment\n")
    project.append_text("pipeline/guidecap/decoders/models/gated_rnn.py")
    shutil.copy(REPOSITORY_ROOT / "tests/decoders/custom/stepwise.py", project / "decoders")
    for name in "photos/.captions.csv.swp", "photos/captions.csv~", "photos/.~lock.captions.csv#":
        (project / name).write_text("image,caption\n0.png,not a caption")
    assert not reproduce_pipeline(
        project, {"decoders.custom": {"model": "stepwise", "guide": "none", "lr": 0.01}}
    )
    assert "up to date" in project.run_dvc("status")


@pytest.mark.slow
def test_decoder_code_edit_reruns_training(project):
    project.append_text("pipeline/guidecap/decoders/models/glstm.py")
    # `score` does not rerun, because the captions are identical.
    assert reproduce_pipeline(project) == {"train", "reinforce", "decode", "export"}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["extraction.py", "new_backbone.py"])
def test_backbone_code_edit_recomputes_features(project, file):
    if file == "new_backbone.py":
        (project / "pipeline/guidecap/images" / file).touch()
        project.append_text(
            "pipeline/guidecap/images/backbone.py", "from guidecap.images import new_backbone\n"
        )
        project.run_dvc("repro", "features")
    project.append_text(f"pipeline/guidecap/images/{file}")
    assert parse_embedded_image_count(project.run_dvc("repro", "features")) == 40
