"""A tiny guidecap project that runs real git and DVC commands."""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

from PIL import Image, ImageDraw
from ruamel.yaml import YAML

from guidecap.base.files import read_yaml
from guidecap.base.nested_keys import flatten_mapping
from guidecap.studies.definition import apply_overrides
from tests.defaults import RECURRENT_DECODERS, REPOSITORY_ROOT

PROJECT_FILES = [
    *["pipeline", "stages", "decoders", "studies", "dvc.yaml", "params.yaml", "Makefile"],
    *[".gitignore", ".gitattributes", ".dvcignore", ".dvc/config", ".dvc/.gitignore"],
]
COLORS = ["red", "green", "blue", "yellow"]
SHAPES = ["ellipse", "rectangle"]
TINY_PARAMS = {
    "dataset.path": "photos",
    "features.backbone": "tiny-random",
    "cca.dim": 4,
    "retrieve.top": 5,
    "train.members": 1,
    "train.guide_scale": 10,
    "train.epochs": 12,
    "train.batch": 10,
    "train.lr": 0.03,
    "decode.beam": 3,
    "decode.rerank_model": None,
    **{f"decoders.{name}.hidden": 16 for name in [*RECURRENT_DECODERS, "transformer"]},
    "decoders.smolvlm.checkpoint": "tiny-random",
    "decoders.smolvlm.backbone": "tiny-random",
}


def draw_shape(image_path, index):
    """Save an image of the colored shape that `index` determines, and return two captions of it."""
    color = COLORS[index % 4]
    shape = SHAPES[index // 4 % 2]
    image = Image.new("RGB", (64, 64), (255, 255 - index // 50, 255 - index % 50))
    bounding_box = (8 + index % 5, 8, 56, 50 + index % 7)
    getattr(ImageDraw.Draw(image), shape)(bounding_box, color)
    image.save(image_path)
    return [f"A {color} {shape}.", f"One {shape} that is {color}."]


class Project:
    def __init__(self, directory):
        self.directory = directory

    def __truediv__(self, relative_path):
        return self.directory / relative_path

    @classmethod
    def create_trained(cls, directory):
        """Copy the repository to `directory`, run the pipeline on the tiny dataset, and commit the result."""
        project = cls(directory)
        for relative_path in PROJECT_FILES:
            project.copy_from(REPOSITORY_ROOT, relative_path)
        project.add_tiny_dataset()
        project.run_command("git", "init", "--quiet")
        project.run_command("git", "config", "user.name", "test")
        project.run_command("git", "config", "user.email", "test@example.invalid")
        project.initial_repro_output = project.run_dvc("repro")
        project.commit_all()
        return project

    def add_tiny_dataset(self):
        """Write 40 captioned images to photos/, and set `TINY_PARAMS`."""
        (self / "photos").mkdir()
        self.write_captions([["image", "split", "caption"]])
        self.add_images(range(40))
        existing_params = flatten_mapping(read_yaml(self / "params.yaml"))  # an older release has fewer
        self.set_params({key: value for key, value in TINY_PARAMS.items() if key in existing_params})

    def copy_from(self, source_directory, relative_path):
        source_path = source_directory / relative_path
        target_path = self / relative_path
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if source_path.is_dir():
            shutil.copytree(
                source_path, target_path, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
            )
        else:
            shutil.copy(source_path, target_path)

    def copy_to(self, directory):
        return Project(shutil.copytree(self.directory, directory))

    def read_captions(self):
        with (self / "photos/captions.csv").open(newline="") as stream:
            return list(csv.reader(stream))

    def write_captions(self, rows):
        with (self / "photos/captions.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)

    def add_images(self, indices):
        splits = ["train", "train", "train", "val", "test"]
        rows = self.read_captions()
        for index in indices:
            for caption in draw_shape(self / f"photos/{index}.png", index):
                rows.append([f"{index}.png", splits[index % 5], caption])
        self.write_captions(rows)

    def set_params(self, overrides):
        """Apply `overrides` by dotted key, and replace params.yaml atomically, as an editor does."""
        values = apply_overrides(read_yaml(self / "params.yaml"), overrides)
        YAML(typ="safe").dump(values, self / "params.new")
        (self / "params.new").replace(self / "params.yaml")

    def append_text(self, relative_path, text="\nEDITED = True\n"):
        with (self / relative_path).open("a") as stream:
            stream.write(text)

    def commit_all(self, track_dataset=True):
        self.run_command("git", "add", "--all")
        if track_dataset and (self / "photos").is_dir() and not (self / "photos.dvc").exists():
            self.run_command("git", "add", "--force", "photos")
        self.run_command("git", "commit", "--quiet", "--message", "test")

    def run_command(self, *command, expect_success=True, **options):
        """Run `command` in the project, assert its exit status, and return its stdout and stderr combined."""
        result = subprocess.run(
            command,
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        assert (result.returncode == 0) == expect_success, result.stdout
        return result.stdout

    def run_dvc(self, *arguments, **options):
        return self.run_command(sys.executable, "-m", "dvc", *arguments, **options)

    def run_stage(self, stage_name, **options):
        return self.run_command(sys.executable, "-m", "stages.run", stage_name, **options)

    @contextmanager
    def start_process(self, *arguments, env=None, module="dvc"):
        """Start `python -m module` in a new process group, and kill the group when the block exits."""
        with subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=env,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def parse_executed_stages(output):
    """Return the stages that DVC executed, except `check`, which may run on any invocation."""
    return set(re.findall(r"Running stage '(\w+)'", output)) - {"check"}


def parse_embedded_image_count(output):
    """Return the total number of images that the log reports as passed to a backbone."""
    return sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) images to embed", output))


def wait_for_output(process, expected_text):
    lines = []
    for line in process.stdout:
        if expected_text in line:
            return
        lines.append(line)
    raise AssertionError(f"The process exited without printing {expected_text!r}:\n{''.join(lines)}")
