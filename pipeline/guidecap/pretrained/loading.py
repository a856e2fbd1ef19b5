"""Load weights, and reject a checkpoint that would leave some of them randomly initialized."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from guidecap.base.errors import UserError
from guidecap.compute.device import fork_rng_state

type Shapes = Mapping[str, tuple[int, ...]]

MAX_LISTED_WEIGHTS = 5
CHECKPOINT_HINT = "Choose another model or revision, or delete the downloaded copy to download it again."


def get_shapes(state_dict: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in state_dict.items()}


def describe_differences(expected: Shapes, actual: Shapes, allow_unexpected: bool = True) -> str:
    """Name the missing weights and those with a wrong shape. Return an empty string if there are none."""
    names_by_category = {
        "Missing weights": [name for name in expected if name not in actual],
        "Wrong shapes": [
            f"{name} is {actual[name]}, expected {shape}"
            for name, shape in expected.items()
            if actual.get(name, shape) != shape
        ],
        "Unexpected weights": [] if allow_unexpected else [name for name in actual if name not in expected],
    }
    return ". ".join(
        f"{category}: {_format_names(names)}" for category, names in names_by_category.items() if names
    )


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_WEIGHTS
    listed_names = "; ".join(sorted(names)[:MAX_LISTED_WEIGHTS])
    return f"{listed_names}; and {omitted_count} more" if omitted_count > 0 else listed_names


def require_weights(location: str, expected: Shapes, actual: Shapes) -> None:
    if differences := describe_differences(expected, actual):
        raise UserError(f"{location} does not match the model. {differences}", hint=CHECKPOINT_HINT)


@contextmanager
def translate_read_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise UserError(f"{location} could not be read: {error}", hint=CHECKPOINT_HINT) from error


def load_transformers_model(
    model_class: Any, location: str, directory: Path, dtype: object = "auto", trust_code: bool = False
) -> Any:
    """Call `from_pretrained`, which by itself only logs a warning for missing weights."""
    with fork_rng_state(), silence_transformers(), translate_read_errors(location):
        model, loading_info = model_class.from_pretrained(
            directory,
            dtype=dtype,
            trust_remote_code=trust_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    actual_shapes = {name: tuple(shape) for name, shape, _ in loading_info["mismatched_keys"]}
    model_shapes = get_shapes(model.state_dict())
    unloaded_names = [*loading_info["missing_keys"], *actual_shapes]
    require_weights(location, {name: model_shapes[name] for name in unloaded_names}, actual_shapes)
    return model


@contextmanager
def silence_transformers() -> Iterator[None]:
    from transformers.utils import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@contextmanager
def check_loaded_weights(location: str) -> Iterator[None]:
    """Validate the state dict of any model that this thread both constructs and loads inside the block.

    `timm.create_model` does both in one call and renames the checkpoint's keys in between, so a hook on
    `load_state_dict` is the only point at which the two can be compared.
    """
    thread_id = threading.get_ident()
    hooked_modules: set[nn.Module] = set()

    def validate_state_dict(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if prefix:  # a submodule, already validated with its root module
            return
        # Older checkpoints lack batch normalization's step counter, which inference does not read.
        shapes = get_shapes(module.state_dict())
        expected = {name: shape for name, shape in shapes.items() if not name.endswith("num_batches_tracked")}
        require_weights(location, expected, get_shapes(state_dict))

    def register_hook(parent: nn.Module, *_: Any) -> None:
        if threading.get_ident() == thread_id and parent not in hooked_modules:
            hooked_modules.add(parent)
            stack.enter_context(parent.register_load_state_dict_pre_hook(validate_state_dict))

    with ExitStack() as stack, nn.modules.module.register_module_module_registration_hook(register_hook):
        yield
