"""Run one stage as dvc.yaml declares it: `python -m stages.run NAME`.

The stage's `main` receives the parameters that its definition lists, in that order and validated against its
annotations, so it cannot read a parameter that DVC does not track. It may also declare these keywords:

- `embedding_fingerprint`: the fingerprint of the feature extraction code.
- `checkpoint_directory`: specific to the stage's inputs, and emptied when the stage succeeds.
- `extendable_directory`: specific to those inputs except `LENGTH_PARAMETERS`, and not emptied.
"""

import os
import runpy
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import get_type_hints

from pydantic import TypeAdapter, ValidationError

STAGES_DIRECTORY = Path(__file__).resolve().parent
LENGTH_PARAMETERS = ("train.epochs", "train.patience")
if __name__ == "__main__":
    # Replaces the working directory, so an experiment's copy imports its code, not the installed package.
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(STAGES_DIRECTORY.with_name("pipeline"))]

from guidecap.base import paths  # noqa: E402
from guidecap.base.errors import UserError, exit_on_error  # noqa: E402
from guidecap.base.progress import log_heartbeat  # noqa: E402
from guidecap.compute.process import configure_process  # noqa: E402
from guidecap.runner.fingerprints import compute_embedding_fingerprint  # noqa: E402
from guidecap.runner.stage_inputs import StageInputs  # noqa: E402


def run_stage(stage_name: str, *arguments: str) -> None:
    configure_process()
    inputs = StageInputs(stage_name, arguments)
    checkpoint_directory = paths.get_store_directory() / "training" / inputs.compute_digest()
    inputs.require_current_fingerprint()
    launcher = shlex.split(os.environ.get("GUIDECAP_LAUNCH", ""))
    if "TORCHELASTIC_RUN_ID" in os.environ:  # a worker; its parent process checks the inputs and cleans up
        call_stage_main(inputs, checkpoint_directory)
        return
    if not (launcher and inputs.is_distributed):
        call_stage_main(inputs, checkpoint_directory)
    elif subprocess.run([*launcher, __file__, stage_name, *arguments], check=False).returncode:
        raise UserError(f"{stage_name} failed under {launcher[0]}", hint="Run it again to resume.")
    inputs.require_unchanged_inputs()
    for checkpoint_file in checkpoint_directory.glob("*.checkpoint"):
        checkpoint_file.unlink(missing_ok=True)


def call_stage_main(inputs: StageInputs, checkpoint_directory: Path) -> None:
    keyword_factories: dict[str, Callable[[], object]] = {
        "embedding_fingerprint": compute_embedding_fingerprint,
        "checkpoint_directory": lambda: checkpoint_directory,
        "extendable_directory": lambda: (
            paths.get_store_directory() / "extendable" / inputs.compute_digest(LENGTH_PARAMETERS)
        ),
    }
    with log_heartbeat(inputs.stage_name):
        main = runpy.run_path(str(STAGES_DIRECTORY / f"{inputs.stage_name}.py"))["main"]
    type_hints = get_type_hints(main, include_extras=True)
    parameter_types = [
        hint for name, hint in type_hints.items() if name not in (*keyword_factories, "return")
    ]
    try:
        params = [
            TypeAdapter(parameter_type).validate_python(value)
            for parameter_type, value in zip(parameter_types, inputs.params.values(), strict=True)
        ]
    except ValidationError:
        raise UserError(
            f"the parameters of {inputs.stage_name} are invalid",
            location=paths.PARAMS,
            hint="Run `dvc repro check` for the details.",
        ) from None
    keyword_arguments = {name: factory() for name, factory in keyword_factories.items() if name in type_hints}
    with log_heartbeat(inputs.stage_name):
        main(*params, **keyword_arguments)


if __name__ == "__main__":
    with exit_on_error():
        run_stage(*sys.argv[1:])
