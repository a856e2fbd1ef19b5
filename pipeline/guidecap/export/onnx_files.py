"""Trace a torch module to an ONNX file."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.images.networks import Preprocessing

EXTRA_MODULES = ("onnx", "onnxruntime", "onnxscript")

type DynamicAxes = Mapping[str, Mapping[int, str]]  # for an input's name, the name of each variable axis


def require_onnx_extra(purpose: str) -> None:
    if missing_names := [name for name in EXTRA_MODULES if not find_spec(name)]:
        raise UserError(
            f"{purpose} needs the onnx extra (not installed: {', '.join(missing_names)})",
            hint="Run `pip install 'guidecap[onnx]'`.",
        )


def create_example_image(preprocessing: Preprocessing) -> Tensor:
    width, height = preprocessing.size
    return torch.zeros(height, width, 3, dtype=torch.uint8)


def write_graph(
    file: Path,
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: DynamicAxes | None = None,
) -> None:
    """Write `module`, whose `forward` takes the values of `inputs` as positional arguments."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    log_message(f"export: tracing {file.name}.")
    dynamic_shapes = tuple(dict((dynamic_axes or {}).get(name, {})) for name in inputs)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # the exporter logs its own deprecations
        try:
            program = torch.onnx.export(
                _TupleInput(module).eval(),
                (tuple(inputs.values()),),
                input_names=list(inputs),
                output_names=output_names,
                dynamic_shapes=(dynamic_shapes,) if dynamic_axes else None,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason, _, _ = str(error.__cause__ or error).strip().partition("\n")
            raise UserError(
                f"torch cannot convert {file.name} ({reason})",
                hint="The backbone or a custom decoder may use an operation that ONNX lacks.",
            ) from error
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    program.save(file)


class _TupleInput(nn.Module):
    """Gives every `forward` one signature, which the structure of `dynamic_shapes` must match."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.module(*inputs)
