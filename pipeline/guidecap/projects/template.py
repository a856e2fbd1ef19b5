"""The files of a new project. It contains no copy of guidecap's code, and runs the installed stages."""

import json
from pathlib import Path

from guidecap.base.paths import BUNDLE, CORRECTIONS
from guidecap.datasets.corrections import NO_CORRECTIONS
from guidecap.projects.pin import PIN_FILE, compute_installed_pin, compute_short_hash

PIPELINE_FILE = Path("dvc.yaml")
GITIGNORE_FILE = Path(".gitignore")
RULE_FILES = [Path(".dvcignore"), Path(".gitattributes")]  # one rule per line, in any order
COPIED_FILES = [*RULE_FILES, Path("params.yaml"), Path("decoders/README.md"), Path("data/demo/scenes.yaml")]


def build_project_files() -> dict[Path, bytes]:
    """Return the content of each project file by its relative path."""
    pipeline = (BUNDLE / PIPELINE_FILE).read_bytes()
    pipeline = pipeline.replace(b"python -m stages.run", b"python -P -m guidecap.stage")
    pipeline = pipeline.replace(b"[pipeline, stages, decoders]", f"[{PIN_FILE}, decoders]".encode())
    pin = compute_installed_pin()
    pin["dvc.yaml"] = compute_short_hash(pipeline)  # lets `upgrade` detect an edit
    return {file: (BUNDLE / file).read_bytes() for file in COPIED_FILES} | {
        GITIGNORE_FILE: (BUNDLE / GITIGNORE_FILE).read_bytes().partition(b"\n# Only in a clone")[0],
        CORRECTIONS: NO_CORRECTIONS,
        PIPELINE_FILE: pipeline,
        PIN_FILE: json.dumps(pin, indent=1).encode() + b"\n",
        Path("README.md"): (BUNDLE / "docs/project.md").read_bytes(),
        # The files that `dvc init` creates, with analytics and update checks disabled.
        Path(".dvc/config"): b"[core]\n    analytics = false\n    check_update = false\n",
        Path(".dvc/.gitignore"): b"/config.local\n/tmp\n/cache\n",
    }
