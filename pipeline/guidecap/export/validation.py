"""Caption the same images with guidecap, and with an export in a process that cannot import guidecap."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.base.progress import log_message, track_progress
from guidecap.captioner.bundle import Bundle
from guidecap.datasets.dataset import Example
from guidecap.evaluation.cached_inference import generate_captions_with_cache
from guidecap.export.script_files import CONFIG_FILE, SCRIPT_DIRECTORY, get_greedy_params
from guidecap.export.source import StoredCaptioner
from guidecap.export.validation_data import ValidationData

MAX_ERROR_LINE_COUNT = 5


@dataclass(frozen=True)
class ReferenceCaptions:
    default: list[str]  # with the captioner's own `decode` section and precision
    greedy: list[str]  # in float32


@dataclass(frozen=True)
class ExportCaptions:
    script: list[str]
    plain: list[str]  # from transformers' pipeline, without the script; empty for ONNX


def generate_reference_captions(
    captioner: StoredCaptioner, bundle: Bundle, data: ValidationData
) -> ReferenceCaptions:
    log_message(f"export: captioning {len(data.examples):,} {data.description} with guidecap.")
    requirements = bundle.model.architecture.requirements
    greedy_bundle = replace(bundle, decode_params=get_greedy_params(bundle.decode_params))
    for field_name, backbone in ("backbone", bundle.backbone), ("grid_backbone", bundle.grid_backbone):
        if backbone and backbone.dtype != torch.float32:
            float32_backbone = captioner.create_float32_backbone(
                requirements, backbone is not bundle.backbone
            )
            greedy_bundle = replace(greedy_bundle, **{field_name: float32_backbone})  # type: ignore[arg-type]
    arguments = captioner.manifest, data.examples, data.store_directory, data.is_local
    return ReferenceCaptions(
        default=list(generate_captions_with_cache(bundle, *arguments)),
        greedy=list(generate_captions_with_cache(greedy_bundle, *arguments)),
    )


def run_export(directory: Path, examples: list[Example]) -> ExportCaptions:
    """Run the export in `directory` on `examples`. Raise `UserError` if its process fails."""
    log_message("export: running the export without guidecap.")
    config = read_json(directory / CONFIG_FILE)
    images = [
        (
            str(Path(example.path).absolute()),
            {column: (example.context or {}).get(column, "") for column in config["context_columns"]},
        )
        for example in examples
    ]
    caption_count = len(images) * (2 if "instruction" in config else 1)
    captions = []
    with tempfile.TemporaryDirectory(prefix="guidecap-") as temporary_directory:
        job_file = Path(temporary_directory, "job.json")
        job_file.write_text(json.dumps(images))
        log_file = job_file.with_name("stderr.txt")
        # -B leaves no __pycache__ in the export, and -P keeps the runner's directory off the import path.
        command = [sys.executable, "-B", "-P", SCRIPT_DIRECTORY / "run_export.py", directory, job_file]
        with (
            log_file.open("wb") as log,
            subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log) as process,
            track_progress("export", caption_count, "captions") as advance,
        ):
            assert process.stdout
            try:
                for line in process.stdout:
                    captions.append(json.loads(line))
                    advance(1)
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            last_lines = log_file.read_text(errors="replace").splitlines()[-MAX_ERROR_LINE_COUNT:]
            cause = f"The export failed to run (exit code {process.returncode}), so it was not kept"
            raise UserError(cause, hint="\n".join(["Its last output:", *last_lines]))
    return ExportCaptions(captions[: len(images)], captions[len(images) :])
