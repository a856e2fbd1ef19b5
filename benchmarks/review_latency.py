"""Measure the time from a key to the painted result in `guidecap review`, while its worker is busy.

Usage: python benchmarks/review_latency.py [--images 10000] [--tiny]

It drives Chromium on a project of generated images, a third of them captioned and a third corrected.
"""

import argparse
import csv
import hashlib
import io
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from ruamel.yaml import YAML

from guidecap.base import paths
from guidecap.base.files import read_yaml
from guidecap.datasets.corrections import Correction, CorrectionLog, Origin, Update
from guidecap.pretrained.hub import TINY_RANDOM
from guidecap.scoring.table import format_table

IMAGE_SIZE = (1024, 768)
KEY_INTERVAL_MS = 400
WORKER_TIMEOUT_MS = 600_000
# Resolves after the first frame that shows another image, or for a key that stays on the image, the next one.
MEASUREMENT_SCRIPT = """(changesImage) => {
  const getName = () => document.getElementById("name").textContent;
  const initialName = getName();
  const isImageShown = () => !document.getElementById("image").hidden;
  const isDone = () => !changesImage || (getName() !== initialName && isImageShown());
  window.latency = new Promise((resolve) => addEventListener("keydown", ({ timeStamp }) => {
    const checkFrame = () => isDone()
      ? setTimeout(() => resolve(performance.now() - timeStamp))
      : requestAnimationFrame(checkFrame);
    requestAnimationFrame(checkFrame);
  }, { once: true }));
}"""


def create_project(directory: Path, image_count: int, is_tiny: bool) -> Path:
    image_directory = directory / "photos"
    image_directory.mkdir()
    rng = np.random.default_rng(0)
    jpeg_contents = []
    for _ in range(50):
        stream = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8)).resize(IMAGE_SIZE).save(stream, "JPEG")
        jpeg_contents.append(stream.getvalue())
    rows = [("image", "caption")]
    updates = []
    for index in range(image_count):
        name = f"{index:06}.jpg"
        content = jpeg_contents[index % len(jpeg_contents)] + name.encode()  # a distinct hash
        (image_directory / name).write_bytes(content)
        text = " ".join(f"word{number}" for number in rng.integers(1000, size=10))
        if index % 3 == 0:
            rows.append((name, text))
        elif index % 3 == 1:
            correction = Correction(text=text, origin=Origin.WRITTEN)
            updates.append(Update(hashlib.sha256(content).hexdigest(), name, 0, [correction]))
    with (image_directory / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)

    project_directory = directory / "project"
    (project_directory / ".dvc").mkdir(parents=True)
    params = read_yaml(paths.BUNDLE / paths.PARAMS) | {"decoder": "smolvlm"}
    params["dataset"]["path"] = str(image_directory)
    if is_tiny:
        params["decoders"]["smolvlm"] |= {"checkpoint": TINY_RANDOM, "backbone": TINY_RANDOM}
    YAML(typ="safe").dump(params, project_directory / paths.PARAMS)
    CorrectionLog(project_directory).append(updates)
    return project_directory


def measure_keys(page: Page, round_count: int) -> dict[str, list[float]]:
    latencies = defaultdict(list)
    keys = [("e", "edit"), ("x", "type"), ("Enter", "save"), ("u", "undo"), ("s", "skip")]
    for key, action in keys * round_count:
        page.wait_for_timeout(KEY_INTERVAL_MS)
        page.evaluate(MEASUREMENT_SCRIPT, action in ("save", "undo", "skip"))
        page.keyboard.press(key)
        latencies[action].append(page.evaluate("window.latency"))
    return latencies


def main(image_count: int, round_count: int, is_tiny: bool) -> None:
    command = [sys.executable, "-m", "guidecap", "review", "--no-browser"]
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        project_directory = create_project(Path(directory), image_count, is_tiny)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start_time = time.monotonic()
        with subprocess.Popen(command, cwd=project_directory, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                page.goto(server.stdout.readline())
                page.locator("#image").wait_for()
                print(f"First image: {time.monotonic() - start_time:.1f} s")
                page.locator("#alternatives li").first.wait_for(timeout=WORKER_TIMEOUT_MS)
                print(f"First draft: {time.monotonic() - start_time:.1f} s")
                latencies = measure_keys(page, round_count)
                print(f"Status at the end: {page.locator('#progress').inner_text()}")
            finally:
                server.terminate()
    rows = [
        [action, *(f"{value:.0f}" for value in np.percentile(values, [50, 95, 100]))]
        for action, values in latencies.items()
    ]
    print(format_table([["Key", "Median (ms)", "95th percentile", "Maximum"], *rows]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=30, help="the number of presses of each key")
    parser.add_argument("--tiny", action="store_true", help="use random models, which need no download")
    arguments = parser.parse_args()
    main(arguments.images, arguments.rounds, arguments.tiny)
