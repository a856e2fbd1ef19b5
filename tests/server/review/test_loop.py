"""From uncaptioned images to a trained captioner, with the real command, worker, browser and DVC."""

import re
import signal
from contextlib import contextmanager

import pytest

from guidecap.datasets.corrections import read_corrections
from tests.project import TINY_PARAMS, Project, draw_shape, parse_embedded_image_count
from tests.server.review.pages import expect, type_caption, wait_for_message

IMAGE_COUNT = 10


@contextmanager
def start_review(project):
    with project.start_process("review", "--no-browser", module="guidecap") as process:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if line.startswith("http://127.0.0.1:"):
                break
        assert lines[-1].startswith("http"), lines
        yield process, lines[-1].strip()


@pytest.mark.slow
def test_draft_correct_and_retrain(tmp_path, open_tab, run_guidecap):
    (tmp_path / "photos").mkdir()
    captions = {
        f"{index}.png": draw_shape(tmp_path / f"photos/{index}.png", index)[0] for index in range(IMAGE_COUNT)
    }
    project = Project(tmp_path / "project")
    exit_code, _, stderr = run_guidecap("init", project.directory, "--data", tmp_path / "photos")
    assert exit_code == 0, stderr
    overrides = {key: value for key, value in TINY_PARAMS.items() if key != "dataset.path"}
    project.set_params(overrides | {"train.epochs": 1})

    with start_review(project) as (process, url):
        page = open_tab(url)
        for index in range(IMAGE_COUNT):
            expect(page.locator("#draft-heading")).to_contain_text("Drafts by the untuned smolvlm")
            expect(page.locator("#image")).to_be_visible()
            name = page.locator("#name").inner_text()
            if index >= 2:
                type_caption(page, captions[name])
            page.keyboard.press("Enter")
            wait_for_message(page, f"Saved {name}")
        process.kill()
        process.communicate(timeout=60)  # returns when the worker, which shares the pipe, has exited too
        expect(page.locator("#connection")).to_contain_text("The server does not respond")
    origins = [correction.origin for (correction,) in read_corrections(project.directory).values()]
    assert origins == ["accepted"] * 2 + ["edited"] * (IMAGE_COUNT - 2)

    with start_review(project) as (process, url):
        page = open_tab(url)
        expect(page.locator("#progress")).to_have_text(f"{IMAGE_COUNT} reviewed")
        output = project.run_dvc("repro")
        assert "8 edited, 2 accepted" in output
        assert re.search(f"grid: 0 images to embed, {IMAGE_COUNT} in the store", output)
        assert parse_embedded_image_count(output) == 0
        expect(page.locator("#draft-heading")).to_contain_text("Drafts by your trained smolvlm")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0]
