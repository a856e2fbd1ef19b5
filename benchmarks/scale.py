"""Time and peak memory of every stage as the data grows: `python -m benchmarks.scale [IMAGES...]`.

The stages after `features` run on synthetic features and captions, with the paper's COCO settings.
`dataset` and `features` run on the same number of small, distinct files, with the tiny backbone.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import Measurements
from benchmarks.timing import measure_command
from guidecap.base.files import read_yaml

DEFAULT_IMAGE_COUNTS = [8000, 80_000, 123_287]


def measure_stages(image_count: int) -> dict[str, Measurements]:
    """Run each stage of dvc.yaml in a temporary copy of the project."""
    source_directory = Path.cwd()
    measurements_by_stage = {}
    with tempfile.TemporaryDirectory() as project_directory, contextlib.chdir(project_directory):
        for name in "pipeline", "stages", "decoders", "benchmarks":
            shutil.copytree(source_directory / name, name)
        for name in "dvc.yaml", "params.yaml":
            shutil.copy(source_directory / name, name)
        _prepare_inputs("dataset", image_count)
        for stage_name in read_yaml(Path("dvc.yaml"))["stages"]:
            if stage_name in ("text", "train"):
                _prepare_inputs(stage_name, image_count)
            measurements = measure_command([sys.executable, "-m", "stages.run", stage_name])
            measurements_by_stage[stage_name] = measurements
            print(image_count, stage_name, measurements, file=sys.stderr, flush=True)
    return measurements_by_stage


def _prepare_inputs(stage_name: str, image_count: int) -> None:
    command = [sys.executable, "-m", "benchmarks.scale_inputs", stage_name, str(image_count)]
    subprocess.run(command, check=True)


def main(image_counts: list[int]) -> None:
    columns = [measure_stages(image_count) for image_count in image_counts]
    print("| Stage |", " | ".join(f"{image_count:,} images" for image_count in image_counts), "|")
    print("|---|" + "---|" * len(columns))
    for stage_name in columns[0]:
        cells = ["{seconds:.1f} s, {gigabytes:.2f} GB".format_map(column[stage_name]) for column in columns]
        print(f"| `{stage_name}` |", " | ".join(cells), "|")


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or DEFAULT_IMAGE_COUNTS)
