import subprocess
import sys

import pytest
from pydantic import ValidationError

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.git import ensure_identity, run_git
from guidecap.datasets import corrections
from guidecap.datasets.corrections import (
    Correction,
    CorrectionLog,
    Origin,
    RevisionConflictError,
    Update,
    apply_corrections,
    count_reverted_records,
    read_corrections,
)

GULL = "a" * 64
TERN = "b" * 64


def create_update(sha256, text, revision=0):
    return Update(sha256, "bird.jpg", revision, [Correction(text=text, origin=Origin.WRITTEN)])


def read_texts(project_directory):
    return {sha256: items[0].text for sha256, items in read_corrections(project_directory).items()}


def test_last_record_supersedes_earlier_ones_and_empty_record_undoes_them(tmp_path):
    log = CorrectionLog(tmp_path)
    assert log.append([create_update(GULL, "A gull."), create_update(TERN, "A tern.")]) == [1, 1]
    assert log.append([create_update(GULL, "Une mouette\n argentée.", 1)]) == [2]
    log.append([Update(TERN, "bird.jpg", 1, [])])
    assert read_texts(tmp_path) == {GULL: "Une mouette argentée."}
    assert "Une mouette argentée." in (tmp_path / paths.CORRECTIONS).read_text()
    assert [record.revision for record in CorrectionLog(tmp_path).get_history(TERN)] == [1, 2]


def test_stale_revision_rejects_all_updates(tmp_path):
    log = CorrectionLog(tmp_path)
    CorrectionLog(tmp_path).append([create_update(GULL, "A gull.")])
    with pytest.raises(RevisionConflictError) as raised:
        log.append([create_update(TERN, "A tern."), create_update(GULL, "A duck.")])
    assert raised.value.sha256s == [GULL]
    assert read_texts(tmp_path) == {GULL: "A gull."}


def test_append_does_not_reread_file(tmp_path, monkeypatch):
    log = CorrectionLog(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(corrections, "parse_records")
        for revision in range(3):
            log.append([create_update(GULL, f"Gull {revision}.", revision)])
    assert read_texts(tmp_path) == {GULL: "Gull 2."}


def test_write_interrupted_at_any_byte_is_ignored(tmp_path):
    log = CorrectionLog(tmp_path)
    log.append([create_update(GULL, "A gull.")])
    log.append([create_update(GULL, "Möwe {}", 1)])
    first_line, second_line = (tmp_path / paths.CORRECTIONS).read_bytes().splitlines(keepends=True)
    for length in [*range(0, len(second_line), 7), len(second_line) - 1]:
        for file in paths.CORRECTIONS, paths.CORRECTIONS_JOURNAL:
            (tmp_path / file).write_bytes(first_line + second_line[:length])
        expected_text = "Möwe {}" if length == len(second_line) - 1 else "A gull."
        assert read_texts(tmp_path) == {GULL: expected_text}
        CorrectionLog(tmp_path).append([create_update(TERN, "A tern.")])
        assert read_texts(tmp_path) == {GULL: expected_text, TERN: "A tern."}


def test_concurrent_processes_lose_no_update(tmp_path):
    script = f"""
import sys
from pathlib import Path
from guidecap.datasets.corrections import *
log = CorrectionLog(Path())
for number in range(20):
    while True:
        added = Correction(text=f"{{sys.argv[1]}} {{number}}", origin="written")
        update = Update("{GULL}", "gull.jpg", log.get_revision("{GULL}"), [*log.get_corrections("{GULL}"), added])
        try:
            log.append([update])
            break
        except RevisionConflictError:
            pass
"""  # noqa: E501
    processes = [subprocess.Popen([sys.executable, "-c", script, name], cwd=tmp_path) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert len({correction.text for correction in read_corrections(tmp_path)[GULL]}) == 40


def test_reverted_records_are_restored_and_manual_edits_are_kept(tmp_path):
    file = tmp_path / paths.CORRECTIONS
    log = CorrectionLog(tmp_path)
    log.append([create_update(GULL, "A gul.")])
    old_content = file.read_bytes()
    log.append([create_update(TERN, "A tern.")])
    file.write_bytes(old_content.replace(b"gul.", b"gull."))
    assert count_reverted_records(tmp_path) == 1
    assert CorrectionLog(tmp_path).restored_count == 1
    assert read_texts(tmp_path) == {GULL: "A gull.", TERN: "A tern."}
    file.unlink()
    log.append([create_update(TERN, "Two terns.", 1)])
    assert read_texts(tmp_path) == {GULL: "A gull.", TERN: "Two terns."}


def test_git_merges_two_clones_and_later_record_wins(tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    run_git(tmp_path, "init", "first")
    ensure_identity(first)
    for file in ".gitattributes", ".gitignore", paths.CORRECTIONS:
        (first / file).write_bytes((paths.BUNDLE / file).read_bytes())
    run_git(first, "add", ".")
    run_git(first, "commit", "-m", "Start")
    run_git(tmp_path, "clone", "first", "second")
    ensure_identity(second)
    CorrectionLog(second).append([create_update(GULL, "Earlier."), create_update(TERN, "A tern.")])
    log = CorrectionLog(first)
    log.append([create_update(GULL, "Later.")])
    for clone in first, second:
        run_git(clone, "commit", "-am", "Correct")
    run_git(first, "pull", "--no-rebase", "--no-edit", str(second))
    assert read_texts(first) == {GULL: "Later.", TERN: "A tern."}
    with pytest.raises(RevisionConflictError):
        log.append([create_update(GULL, "Written before the merge.", 1)])


@pytest.mark.parametrize("line_ending", [b"\r\n", b"\r"])
def test_file_saved_by_editor_is_read_and_extended(tmp_path, line_ending):
    CorrectionLog(tmp_path).append([create_update(GULL, "A gull."), create_update(TERN, "A tern.")])
    file = tmp_path / paths.CORRECTIONS
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", line_ending))
    (tmp_path / paths.CORRECTIONS_JOURNAL).unlink()
    CorrectionLog(tmp_path).append([create_update(TERN, "Two terns.", 1)])
    assert read_texts(tmp_path) == {GULL: "A gull.", TERN: "Two terns."}


def test_invalid_line_is_named_in_error(tmp_path):
    CorrectionLog(tmp_path).append([create_update(GULL, "A gull.")])
    file = tmp_path / paths.CORRECTIONS
    file.write_text(file.read_text().replace("written", "typed"))
    with pytest.raises(UserError, match=r"corrections.jsonl, line 1: corrections.0.origin: .*'written'"):
        read_corrections(tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"text": " "},
        {"text": "..."},
        {"text": "a" * 2001},
        {"text": "\ud800"},
        {"origin": "confirmed"},
        {"origin": "dataset"},
    ],
)
def test_invalid_correction_is_rejected(fields):
    with pytest.raises(ValidationError):
        Correction(**{"text": "A gull.", "origin": "written"} | fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"text": "c", "origin": "written", "replaces": "a"}, "c:written b:dataset"),
        ({"text": "", "origin": "written", "replaces": "a"}, "b:dataset"),
        ({"text": "b", "origin": "confirmed", "replaces": "b"}, "a:dataset b:confirmed"),
        ({"text": "z", "origin": "confirmed", "replaces": "z"}, "a:dataset b:dataset"),
        ({"text": "a", "origin": "written", "replaces": "z"}, "a:written b:dataset"),
        ({"text": "a", "origin": "accepted"}, "a:accepted b:dataset"),  # later copied into the dataset
        ({"text": "c", "origin": "edited", "draft": "d"}, "a:dataset b:dataset c:edited"),
        ({"text": "c ", "origin": "edited", "draft": "c"}, "a:dataset b:dataset c:accepted"),
        ({"text": "C.", "origin": "edited", "draft": "c"}, "a:dataset b:dataset C.:accepted"),
        ({"text": "猫、犬", "origin": "edited", "draft": "猫犬"}, "a:dataset b:dataset 猫、犬:accepted"),
    ],
)
def test_correction_is_applied_to_dataset_captions(fields, expected):
    captions = apply_corrections(["a", "b"], [Correction(**fields)])
    assert " ".join(f"{caption.text}:{caption.origin}" for caption in captions) == expected
