"""Projects created by earlier releases, and the source of a custom decoder before and after porting."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from guidecap.base.files import read_json, write_json
from tests.defaults import REPOSITORY_ROOT
from tests.project import Project

RELEASES_0_1 = ["ce1fbad", "dde9972"]
RELEASE_0_2 = "25e2d94"
GRU_0_1 = """
import torch
from torch import nn

from pipeline.decoders.base import Decoder, Linear
from pipeline.decoders.params import GruParams


class Model(Decoder):
    def __init__(self, params: GruParams, sizes):
        super().__init__(params, sizes)
        self.word_input = Linear(params.hidden, params.inputs)
        self.cell = nn.GRUCell(params.inputs, params.hidden)

    def first_state(self, image, guide):
        return (torch.tanh(image),)

    def step(self, word, state):
        return (self.cell(word, state[0]),)
"""
GRU_SCHEMA_0_1 = """

class GruParams(DecoderParams):
    inputs: int = Field(ge=1)


def _by_model(block):
    if block.get("model") == "gru":
        return GruParams(**block)
    return GatedRnnParams(**block) if block.get("model") == "gated_rnn" else block


DecoderBlock = Annotated[SerializeAsAny[DecoderParams], BeforeValidator(_by_model)]
"""
PORTED_GRU = """
import torch
from torch import nn

from guidecap.decoders.recurrent import Linear, RecurrentDecoder, RecurrentParams


class GruParams(RecurrentParams):
    inputs: int


class Model(RecurrentDecoder):
    schema = GruParams

    def __init__(self, params, sizes):
        super().__init__(params, sizes)
        self.word_input = Linear(params.hidden, params.inputs)
        self.cell = nn.GRUCell(params.inputs, params.hidden)

    def first_state(self, image, guide):
        return (torch.tanh(image),)

    def advance(self, word, state):
        return (self.cell(word, state[0]),)
"""


def run_released_command(release, working_directory, *arguments):
    """Run the `guidecap` command of the commit `release`."""
    archive = subprocess.run(["git", "archive", release], cwd=REPOSITORY_ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    source_directory = Path(release).resolve()
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source_directory, filter="data")
    import_directory = source_directory / "pipeline" if release == RELEASE_0_2 else source_directory
    environment = os.environ | {"PYTHONPATH": str(import_directory)}
    Project(working_directory).run_command(sys.executable, "-m", "guidecap", *arguments, env=environment)
    if release == RELEASE_0_2:  # it reads its version from the installed distribution
        pin_file = Path("project/guidecap.json")
        write_json(pin_file, read_json(pin_file) | {"version": "0.2.0"})


def create_legacy_project(release="dde9972"):
    run_released_command(release, Path(), "init", "project")
    return Project(Path("project").resolve())
