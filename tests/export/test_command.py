"""`guidecap export`: its report, its model card, its errors, and the directory that it writes."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys

import pytest

from guidecap.base.files import read_json
from guidecap.export import formats, onnx_files, workflow
from tests.decoders.factories import create_architecture
from tests.export.factories import STORED_CAPTIONERS, assert_no_local_paths, write_captioner

RECURRENT_CAPTIONER = STORED_CAPTIONERS / "format-5"


@pytest.fixture
def run_export(run_guidecap, captions_by_path, tmp_path, monkeypatch):
    """A function that exports a captioner to exports/model, with the test's images as --data."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exports").mkdir()

    def run_command(format_name, captioner_directory, output_directory="exports/model"):
        options = "--format", format_name, "--model", captioner_directory, "--data", "photos"
        return run_guidecap("export", *options, output_directory)

    return run_command


def parse_report_row(stdout, label):
    return re.search(rf"^{re.escape(label)} +(.*)", stdout, re.MULTILINE)[1].split()


def replace_onnx_writer(monkeypatch, caption_method):
    """Make the export's script a `Captioner` whose `caption` has the body `caption_method`."""

    def write_script(directory, source):
        (directory / "caption_support.py").touch()
        (directory / "caption.py").write_text(
            f"class Captioner:\n config = {{}}\n def caption(self, *_): {caption_method}"
        )
        (directory / "caption_config.json").write_text(
            '{"context_columns": [], "search": {"forced_ids": [], "constraints": null}}'
        )

    monkeypatch.setitem(formats.WRITERS, "onnx", write_script)


@pytest.mark.slow
def test_project_export_is_validated_on_val_and_documented(project, run_guidecap, tmp_path, monkeypatch):
    monkeypatch.chdir(project / "photos")
    output_directory = tmp_path / "model"
    output_directory.mkdir(mode=0o700)
    exit_code, stdout, stderr = run_guidecap("export", "--format", "onnx", output_directory)
    assert exit_code == 0, stderr
    assert parse_report_row(stdout, "export, caption.py") == parse_report_row(stdout, "guidecap, greedy")
    assert parse_report_row(stdout, "export, caption.py")[0] == "8/8"
    val_scores = read_json(project / "metrics/scores.json")["val"]
    expected_cells = [f"{val_scores[name]:.2f}" for name in ("rouge_l", "cider", "keyword_f1")]
    assert parse_report_row(stdout, "guidecap, default (beam 3)")[1:] == expected_cells
    assert output_directory.stat().st_mode & 0o777 == 0o700

    card = (output_directory / "README.md").read_text()
    baseline_cider = read_json(project / "metrics/baselines.json")["test"]["constant"]["cider"]
    assert "| train | 24 | 48 |" in card
    assert re.search(rf"test: the best constant caption .* {baseline_cider:.2f} ", card)
    assert "the bag of words of every training caption" in card
    assert_no_local_paths(output_directory, tmp_path, "that is red")

    command = [sys.executable, output_directory / "caption.py", "missing.png", "3.png"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("missing.png: ")
    _, expected_output, _ = run_guidecap("caption", "--beam", "1", "3.png")
    assert process.stdout.removeprefix("3.png\t") in expected_output

    project.set_params({"decode.beam": 2})
    exit_code, _, stderr = run_guidecap("export", "--format", "onnx", tmp_path / "stale")
    assert exit_code == 1
    assert "out of date" in stderr
    assert not list(tmp_path.glob("stale*"))


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["peft", "transformers"])
def test_score_without_the_guide_is_reported(
    format_name, run_export, captions_by_path, tmp_path, monkeypatch, capsys
):
    architecture = create_architecture("smolvlm", backbone="tiny-random", prompt='Say "```"\n{{ x }}.')
    captioner_directory = write_captioner(tmp_path / "captioner", architecture, captions_by_path)
    exit_code, stdout, stderr = run_export(format_name, captioner_directory)
    assert exit_code == 0, stderr
    assert parse_report_row(stdout, "export, caption.py")[0] == "8/8"
    assert parse_report_row(stdout, "export, plain pipeline")[0] != "8/8"
    card = (tmp_path / "exports/model/README.md").read_text()
    assert "the model lacks the guide" in card
    assert "the model lacks the guide" in stdout

    monkeypatch.chdir(tmp_path / "exports/model")
    shutil.copy(tmp_path / "photos/0.png", "photo.jpg")
    (tmp_path / "example.py").write_text(re.search(r"(?s)\n```python\n(.*?)\n```\n", card)[1])
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out.strip()


def test_disagreement_is_an_error_and_is_in_the_card(run_export, tmp_path, monkeypatch):
    replace_onnx_writer(monkeypatch, "return 'nothing'")
    exit_code, stdout, stderr = run_export("onnx", RECURRENT_CAPTIONER)
    assert exit_code == 1
    assert "does not reproduce guidecap's captions" in stderr
    for text in " ".join(stdout.split()), (tmp_path / "exports/model/README.md").read_text():
        assert "differs from guidecap's greedy captions on 8 of 8 images" in text
        assert "scores below guidecap's default: ROUGE-L -" in text


def test_export_that_imports_guidecap_fails_and_is_not_kept(run_export, tmp_path, monkeypatch):
    replace_onnx_writer(monkeypatch, "import guidecap")
    exit_code, _, stderr = run_export("onnx", RECURRENT_CAPTIONER)
    assert exit_code == 1
    assert "ModuleNotFoundError" in stderr
    assert not list((tmp_path / "exports").iterdir())


@pytest.mark.parametrize(("signal_number", "expected_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_interrupted_export_leaves_nothing(signal_number, expected_code, run_export, tmp_path, monkeypatch):
    def write_and_interrupt(directory, source):
        (directory / "encoder.onnx").touch()
        signal.raise_signal(signal_number)

    monkeypatch.setitem(formats.WRITERS, "onnx", write_and_interrupt)
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background shell ignores it
    try:
        assert run_export("onnx", RECURRENT_CAPTIONER)[0] == expected_code
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert not list((tmp_path / "exports").iterdir())


def test_directory_that_is_filled_during_the_export_is_not_replaced(run_export, tmp_path, monkeypatch):
    user_file = tmp_path / "exports/model/notes.txt"
    user_file.parent.mkdir()
    replace_onnx_writer(monkeypatch, f"return str(open({str(user_file)!r}, 'w').write('notes'))")
    exit_code, _, stderr = run_export("onnx", RECURRENT_CAPTIONER)
    assert exit_code == 1
    assert os.listdir(user_file.parent) == ["notes.txt"]  # noqa: PTH208
    (card_file,) = tmp_path.glob("exports/model.partial-*/README.md")
    assert f"The complete export is in {card_file.parent}." in stderr


@pytest.mark.parametrize(
    ("output_directory", "expected_cause"),
    [("photos", "is not empty"), ("photos/0.png", "is a file"), ("captioner/onnx", "a stage's output")],
)
def test_unusable_directory_is_rejected_before_loading(
    output_directory, expected_cause, run_export, monkeypatch
):
    monkeypatch.delattr(workflow, "write_validated_export")
    exit_code, _, stderr = run_export("onnx", "captioner", output_directory)
    assert exit_code == 1
    assert expected_cause in stderr


@pytest.mark.parametrize(
    ("format_name", "decoder_name", "guide_kind", "member_count", "expected_text"),
    [
        ("peft", "lstm", "none", 1, "trained from scratch. Use --format onnx"),
        ("onnx", "smolvlm", "none", 2, "ensemble of 2 adapters"),
        ("transformers", "smolvlm", "embedding", 1, "cannot carry `guide: embedding`"),
        ("onnx", "lstm", "none", 1, "pip install 'guidecap[onnx]'"),
    ],
)
def test_unsupported_export_names_the_cause(
    format_name,
    decoder_name,
    guide_kind,
    member_count,
    expected_text,
    run_export,
    captions_by_path,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setattr(onnx_files, "find_spec", lambda name: None)
    overrides = {"backbone": "tiny-random"} if decoder_name == "smolvlm" else {}
    architecture = create_architecture(decoder_name, guide=guide_kind, **overrides)
    directory = write_captioner(tmp_path / "captioner", architecture, captions_by_path, member_count)
    exit_code, _, stderr = run_export(format_name, directory)
    assert exit_code == 1
    assert expected_text in stderr
    assert not list((tmp_path / "exports").iterdir())


def test_captioner_outside_a_project_needs_data(run_guidecap, tmp_path):
    exit_code, _, stderr = run_guidecap(
        "export", "--format", "onnx", "--model", RECURRENT_CAPTIONER, tmp_path / "a"
    )
    assert exit_code == 1
    assert "Pass --data DIRECTORY" in stderr
