"""`guidecap upgrade`, on a current project and on projects created by guidecap 0.1 and 0.2."""

import errno
import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from guidecap import Captioner, UserError
from guidecap.base.files import read_json, read_yaml, write_json
from guidecap.cli.project import init_project
from guidecap.config.schema import validate_config
from guidecap.datasets.corrections import read_corrections
from guidecap.projects.pin import compute_short_hash
from guidecap.projects.upgrade import upgrade_project
from guidecap.runner.fingerprints import compute_stage_fingerprint, read_library_sources
from guidecap.runner.stage_inputs import StageInputs
from guidecap.studies.definition import apply_overrides
from tests.defaults import RECURRENT_DECODERS, load_config
from tests.project import Project
from tests.projects.releases import (
    GRU_0_1,
    GRU_SCHEMA_0_1,
    PORTED_GRU,
    RELEASE_0_2,
    RELEASES_0_1,
    create_legacy_project,
    run_released_command,
)


def assert_decoders_keep_their_settings(values_before, values_after, decoders):
    for decoder in decoders:
        expected = validate_config(values_before | {"decoder": decoder})
        actual = validate_config(values_after | {"decoder": decoder})
        assert (actual.text, actual.train, actual.reinforce) == (
            expected.text,
            expected.train,
            expected.reinforce,
        )
        assert actual.decode == expected.decode.model_copy(update={"rerank_model": "auto"})
        assert actual.decoders[decoder] == expected.decoders[decoder]


def assert_new_decoders_have_current_defaults(values, expected_blocks=None):
    for decoder in "transformer", "smolvlm":
        expected = load_config({"decoder": decoder})
        actual = validate_config(values | {"decoder": decoder})
        for section in "text", "train", "reinforce", "decode":
            assert getattr(actual, section) == getattr(expected, section)
        assert actual.decoders[decoder] == (expected_blocks or expected.decoders)[decoder]


def create_current_project():
    init_project(Path("p"))
    return Project(Path("p").resolve())


def list_tracked_files(project):
    return set(project.run_command("git", "ls-files").split())


@pytest.mark.parametrize("release", RELEASES_0_1)
def test_upgrade_of_0_1_project_removes_copied_code_and_preserves_parameters(release):
    project = create_legacy_project(release)
    project.append_text("params.yaml", "# my note\n")
    values_before = read_yaml(project / "params.yaml")
    head_commit = project.run_command("git", "rev-parse", "HEAD")
    assert not validate_config(values_before).features.flip  # an older file is valid as it is
    messages = upgrade_project(project.directory)

    init_project(Path("new"))
    assert list_tracked_files(project) == list_tracked_files(Project(Path("new")))
    assert "no longer run" not in str(messages)
    assert (project / "dvc.yaml").read_bytes() == Path("new/dvc.yaml").read_bytes()
    values_after = read_yaml(project / "params.yaml")
    assert_decoders_keep_their_settings(values_before, values_after, values_before["decoders"])
    assert_new_decoders_have_current_defaults(values_after)
    assert "+# my note" in project.run_command("git", "diff", "HEAD", "params.yaml")
    assert project.run_command("git", "rev-parse", "HEAD") == head_commit
    assert upgrade_project(project.directory) == ["Nothing needed to change."]


def test_upgrade_preserves_user_edits():
    project = create_legacy_project()
    edited_files = ["pipeline/text/tokens.py", "studies/glstm.yaml", "docs/data.md", ".gitignore", "dvc.yaml"]
    for index, relative_path in enumerate(edited_files):
        project.append_text(relative_path, "# user edit\n")
        if index == 1:
            project.commit_all()
    (project / "stages/custom.py").write_text("# user edit\n")
    project.append_text("pipeline/decoders/models/gated_rnn.py", "# user edit\n")
    messages = "\n".join(upgrade_project(project.directory))
    for relative_path in (
        *edited_files[:-1],
        "dvc.yaml.old-1",
        "stages/custom.py",
        "pipeline/decoders/models/gated_rnn.py",
    ):
        assert "# user edit" in (project / relative_path).read_text()
    assert "pipeline/text/tokens.py" in messages
    assert "dvc.yaml.old-1" in messages
    assert "pipeline/decoders/models/gated_rnn.py is kept, but is not used until you port it" in messages
    assert (project / "pipeline/decoders/params.py").is_file()


def test_upgrade_preserves_edits_amended_into_initial_commit():
    project = create_legacy_project()
    (project / "pipeline/decoders/models/gru.py").write_text(GRU_0_1)
    project.append_text("pipeline/text/tokens.py", "# user edit\n")
    project.run_command("git", "add", "--all")
    project.run_command("git", "commit", "--amend", "--message", "Squashed")
    assert "no longer run: pipeline/" in str(upgrade_project(project.directory))
    assert "# user edit" in (project / "pipeline/text/tokens.py").read_text()
    assert (project / "pipeline/decoders/models/gru.py").read_text() == GRU_0_1


@pytest.mark.parametrize("is_committed", [False, True])
def test_project_that_0_2_upgraded_gets_defaults_for_new_decoders(is_committed):
    project = create_legacy_project()
    project.set_params({"train.epochs": 20})
    project.commit_all()
    run_released_command(RELEASE_0_2, project.directory, "upgrade")
    if is_committed:
        project.commit_all()
    values_before = read_yaml(project / "params.yaml")
    project.set_params({"train.batch": 7})  # set under 0.2, so it applies to every decoder
    upgrade_project(project.directory)
    values_after = read_yaml(project / "params.yaml")
    assert values_after["train"]["batch"] == 7
    assert_decoders_keep_their_settings(
        values_before, apply_overrides(values_after, {"train.batch": 100}), RECURRENT_DECODERS
    )
    assert_new_decoders_have_current_defaults(
        apply_overrides(values_after, {"train.batch": None}), values_before["decoders"]
    )


def test_0_2_project_keeps_its_values_and_ignores_its_dataset():
    project = create_legacy_project(RELEASE_0_2)
    project.add_tiny_dataset()
    project.append_text(".gitignore", "!/notes.txt\n")
    for relative_path in "notes.txt", "data/demo/a.jpg":
        (project / relative_path).touch()
    values_before = read_yaml(project / "params.yaml")
    upgrade_project(project.directory)
    values_after = read_yaml(project / "params.yaml")
    del values_after["decoders"]["huggingface"]  # new in 0.3
    assert validate_config(values_after) == validate_config(values_before)
    assert read_corrections(project.directory) == {}
    assert "corrections.jsonl" in list_tracked_files(project)
    assert project.run_command("git", "ls-files", "--others", "--exclude-standard") == "notes.txt\n"
    assert upgrade_project(project.directory) == ["Nothing needed to change."]


def test_stages_receive_and_track_legacy_defaults(monkeypatch):
    project = create_legacy_project()
    upgrade_project(project.directory)
    monkeypatch.chdir(project.directory)
    assert StageInputs("train").params["train"]["epochs"] == 8
    assert StageInputs("text").params["text"]["tokens"] == "words"
    values = read_yaml(project / "params.yaml")
    edited_values = apply_overrides(values, {"legacy_defaults.train.epochs": 3})
    sources = read_library_sources()
    for stage, is_change_expected in ("train", True), ("text", False):
        original_fingerprint = compute_stage_fingerprint(stage, values, sources)
        edited_fingerprint = compute_stage_fingerprint(stage, edited_values, sources)
        assert (edited_fingerprint != original_fingerprint) == is_change_expected
    project.set_params({"train.epochs": 2})
    assert StageInputs("train").params["train"]["epochs"] == 2


def test_upgrade_can_be_repeated_after_disk_fills_at_any_write(monkeypatch):
    original = create_legacy_project()
    original.append_text("dvc.yaml", "# user edit\n")
    reference = original.copy_to(Path("reference").resolve())
    upgrade_project(reference.directory)
    write_bytes = Path.write_bytes
    for failing_index in itertools.count():
        project = original.copy_to(Path(f"copy-{failing_index}").resolve())
        write_indices = itertools.count()

        def write_until_disk_is_full(path, content, failing_index=failing_index, write_indices=write_indices):
            if next(write_indices) == failing_index:
                write_bytes(path, content[: len(content) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            return write_bytes(path, content)

        with monkeypatch.context() as patch, suppress(OSError):
            patch.setattr(Path, "write_bytes", write_until_disk_is_full)
            upgrade_project(project.directory)
            break
        upgrade_project(project.directory)
        assert project.run_command("git", "write-tree") == reference.run_command("git", "write-tree")
    assert failing_index >= 5


def test_upgrade_can_be_repeated_after_git_failure():
    project = create_legacy_project()
    (project / "pipeline/decoders/models/gru.py").write_text(GRU_0_1)
    uninterrupted = project.copy_to(Path("uninterrupted").resolve())
    (project / ".git/index.lock").touch()
    with pytest.raises(UserError, match="git add"):
        upgrade_project(project.directory)
    (project / ".git/index.lock").unlink()
    assert upgrade_project(project.directory) == upgrade_project(uninterrupted.directory)
    expected_diff = uninterrupted.run_command("git", "diff", "--cached")
    assert project.run_command("git", "diff", "--cached") == expected_diff


def test_only_outputs_in_dvc_lock_are_reported_as_unused():
    project = create_legacy_project()
    (project / "data/captions").mkdir()  # created by the user
    outputs = [{"path": path} for path in ("data/bow", "data/captioner", "metrics/cca.json")]
    write_json(
        project / "dvc.lock", {"stages": {"bow": {"cmd": "python -m stages.run bow", "outs": outputs}}}
    )
    messages = upgrade_project(project.directory)
    assert "Outputs now go to data/out, and these are no longer used: data/bow" in messages


def test_existing_output_directory_aborts_upgrade():
    project = create_legacy_project()
    (project / "data/out/text").mkdir(parents=True)
    with pytest.raises(UserError, match=r"Nothing was written.*data/out"):
        upgrade_project(project.directory)
    assert project.run_command("git", "status", "--porcelain") == ""


@pytest.mark.slow
def test_upgraded_project_with_ported_decoder_reproduces_its_scores(run_guidecap, monkeypatch):
    project = create_legacy_project()
    (project / "pipeline/decoders/models/gru.py").write_text(GRU_0_1)
    project.append_text("pipeline/decoders/params.py", GRU_SCHEMA_0_1)
    project.add_tiny_dataset()
    block = {"model": "gru", "guide": "none", "hidden": 16, "lr": 0.03, "init_range": 0.1, "inputs": 8}
    project.set_params({"decoders.gru": block, "decoder": "gru", "train.precision": "float32"})
    project.run_dvc("repro")
    project.commit_all()
    old_scores = read_json(project / "metrics/scores.json")
    old_captioner_directory = Path("old-captioner").resolve()
    shutil.copytree(project / "data/captioner", old_captioner_directory)

    monkeypatch.chdir(project.directory)
    assert "Copy it to decoders/gru.py" in run_guidecap("upgrade")[1]
    (project / "decoders/gru.py").write_text(PORTED_GRU)
    project.run_dvc("repro")
    exit_code, stdout, stderr = run_guidecap("compare", "HEAD", "workspace", "--html", "both.html")
    assert (exit_code, stdout.count("+0.00 to +0.00")) == (0, 8)
    assert "missing" not in stderr
    assert "train.epochs" not in stdout
    for split, scores in read_json(project / "metrics/scores.json").items():
        assert scores == old_scores[split] | {"keyword_f1": scores["keyword_f1"]}

    with pytest.raises(UserError, match=r"decoder\.py is missing"):
        Captioner.load(old_captioner_directory)
    shutil.copy("decoders/gru.py", old_captioner_directory / "decoder.py")
    old_captioner = Captioner.load(old_captioner_directory, trust_code=True)
    new_captioner = Captioner.load()
    assert old_captioner.caption("photos/1.png") == new_captioner.caption("photos/1.png")


def test_pin_mismatch_blocks_stages_until_upgrade():
    project = create_current_project()
    project.append_text("dvc.yaml", "# user edit\n")
    write_json(project / "guidecap.json", read_json(project / "guidecap.json") | {"code": "other"})
    assert "Run `guidecap upgrade`" in project.run_dvc("repro", "check", expect_success=False)
    upgrade_project(project.directory)
    project.run_dvc("repro", "check")
    assert "# user edit" in (project / "dvc.yaml").read_text()


@pytest.mark.parametrize("is_edited", [False, True])
def test_upgrade_installs_new_pipeline_and_decoder_blocks(is_edited):
    project = create_current_project()
    current_pipeline = (project / "dvc.yaml").read_bytes()
    values = read_yaml(project / "params.yaml")
    (project / "dvc.yaml").write_bytes(b"stages: {}\n" + b"# user edit\n" * is_edited)
    pin = {"version": "0.1.9", "code": "old", "dvc.yaml": compute_short_hash(b"stages: {}\n")}
    write_json(project / "guidecap.json", pin)
    project.set_params({"decoders": {"ret-glstm": values["decoders"]["ret-glstm"] | {"hidden": 9}}})
    upgrade_project(project.directory)
    assert (project / "dvc.yaml").read_bytes() == current_pipeline
    assert (project / "dvc.yaml.old-1").exists() == is_edited
    values["decoders"]["ret-glstm"]["hidden"] = 9
    assert read_yaml(project / "params.yaml") == values


@pytest.mark.parametrize(
    ("pin", "expected_message"),
    [(json.dumps({"version": "10.0", "code": "", "dvc.yaml": ""}), "Install that"), ("<<<<<<<", "corrupt")],
)
def test_newer_or_corrupt_pin_is_rejected(pin, expected_message):
    project = create_current_project()
    (project / "guidecap.json").write_text(pin)
    with pytest.raises(UserError, match=expected_message):
        upgrade_project(project.directory)
