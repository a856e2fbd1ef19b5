import hashlib
import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from guidecap.base import paths
from guidecap.base.files import write_csv, write_json
from guidecap.reporting.params import ReportParams
from guidecap.runs import staleness
from stages import report
from tests.scoring.factories import run_score_stage


class SampleImage(NamedTuple):
    id: str
    split: str
    color: str
    caption: str
    references: list[str]


class ComparisonOutput(NamedTuple):
    path: Path
    stderr: str


MARKUP = """</script><!--<img src=x onerror="document.title='ran'"> {{ 7 * 7 }} &amp;"""
# Sorted by id, like the images table.
SAMPLE_IMAGES = [
    SampleImage("<b>&'.png", "val", "black", MARKUP, [f"see {MARKUP}"]),
    SampleImage("boat.png", "test", "blue", "a boat at sea", ["A boat at sea."]),
    SampleImage(
        "car10.png", "val", "red", "a red car is parked", ["A red car is parked.", "The red car is parked."]
    ),
    SampleImage("car9.png", "val", "lime", "a man carrying a bag", ["Green Café door"]),
    SampleImage(
        "kite.png", "train", "white", "", ["A kite.", "Two kites.", "Some string.", "The wind.", MARKUP]
    ),
]


@pytest.fixture
def write_run_outputs(tmp_path, monkeypatch):
    """A function that writes a run's outputs to the working directory and runs the score stage."""
    monkeypatch.chdir(tmp_path)

    def write_outputs(caption_overrides=(), guide="retrieval", member_count=1, best_epoch=2):
        Path("photos").mkdir(exist_ok=True)
        image_rows = []
        caption_rows = []
        for image in SAMPLE_IMAGES:
            path = tmp_path / "photos" / f"{image.color}.png"
            Image.new("RGB", (640, 480), image.color).save(path)
            image_rows.append((image.id, str(path), hashlib.sha256(path.read_bytes()).hexdigest()))
            caption_rows += [(image.id, image.split, text) for text in image.references]
        for split in "val", "test":
            results = [
                {"image_id": image.id, "caption": dict(caption_overrides).get(image.id, image.caption)}
                for image in SAMPLE_IMAGES
                if image.split == split
            ]
            write_json(paths.GENERATED_CAPTIONS / f"{split}.json", results)
        write_json(
            paths.CONFIDENCE_INPUTS, {"val": [[-1, None], [-3, None], [-2, None]], "test": [[-1, None]]}
        )
        pd.DataFrame(image_rows, columns=["id", "path", "sha256"]).to_parquet(paths.IMAGES)
        pd.DataFrame(caption_rows, columns=["id", "split", "text"]).to_parquet(paths.CAPTIONS)
        train_indices = [index for index, (_, split, _) in enumerate(caption_rows) if split == "train"]
        np.save(paths.RETRIEVED, [np.roll(train_indices, -shift) for shift in range(len(SAMPLE_IMAGES))])

        write_json(paths.METRICS / "dataset.json", {"name": "<i>toy</i>", "splits": "synthetic"})
        write_json(
            paths.MODEL / "model.json",
            {"name": "custom", "params": {"guide": guide}, "members": member_count},
        )
        write_json(
            paths.MODEL / "train.json",
            {"parameters": 1234, "best_epoch": best_epoch, "val_perplexity": 7.39, "hardware": {}},
        )
        curves = [
            {"epoch": epoch, "train_loss": 4 / epoch, "val_loss": 2 + abs(epoch - 2)} for epoch in (1, 2, 3)
        ]
        write_csv(paths.MODEL / "curves.csv", curves)
        run_score_stage()

    return write_outputs


@pytest.fixture
def render_report(write_run_outputs):
    write_run_outputs()

    def run_report_stage(split="val"):
        report.main(ReportParams(split=split))
        return paths.REPORT.read_text(encoding="utf-8")

    return run_report_stage


@pytest.fixture
def render_comparison(write_run_outputs, tmp_path, run_guidecap, monkeypatch):
    """A function that compares HEAD with a stale workspace in which one caption is better and one worse."""
    write_run_outputs()
    write_json(Path("params.yaml"), {"beam": 1, "path": "/old/sets/toy", "seed": 0})
    Path(".dvc").mkdir()
    Path(".dvc/config").write_text("[core]\nanalytics = false\n")
    for command in "init", "add .", "-c user.name=Test -c user.email=test@example.com commit -m A":
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    write_run_outputs({"car9.png": "green café door", "car10.png": "nothing"})
    write_json(Path("params.yaml"), {"beam": MARKUP, "path": str(tmp_path / "sets/moved"), "seed": 0})

    stale_reason = f"{tmp_path / 'sets/moved'} has changed"
    monkeypatch.setattr(
        staleness, "find_stale_reason", lambda run, _: None if run.is_commit else stale_reason
    )

    def run_compare(*extra_run_names):
        path = tmp_path / "out" / f"{len(extra_run_names)}.html"
        arguments = [*extra_run_names, "HEAD", "workspace", "--allow-stale", "--html", path]
        exit_code, _, stderr = run_guidecap("compare", *arguments)
        assert exit_code == 0, stderr
        return ComparisonOutput(path, stderr)

    return run_compare


@pytest.fixture
def parse_cards():
    def parse_cards_by_id(html):
        cards = json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])
        return {card["id"]: card for card in cards}

    return parse_cards_by_id


@pytest.fixture
def markup():
    return MARKUP


@pytest.fixture
def open_page(browser):
    """A function that opens a file. Any other request, script error or console message fails the test."""
    context = browser.new_context(offline=True)
    errors = []

    def open_file(path, width=1366):
        url = path.resolve().as_uri()

        def check_request(request):
            if not request.url.startswith((url, "data:")):
                errors.append(request.url)

        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", check_request)
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(url)
        return page

    yield open_file
    context.close()
    assert not errors
