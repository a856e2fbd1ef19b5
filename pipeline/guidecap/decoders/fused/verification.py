"""Compares an explicit backward pass, which duplicates a model's equations, with autograd before each use."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from guidecap.base.progress import log_message

if TYPE_CHECKING:
    from guidecap.decoders.recurrent import RecurrentDecoder

BATCH_SIZES = [3, 3, 2, 2, 2, 1, 1, 1]  # of the time steps of a packed batch
INPUT_SCALE = 5  # large enough to reach any saturation or clamp


@torch.enable_grad()
def verify_fused_unroll(decoder: RecurrentDecoder) -> bool:
    """Return whether `fused_unroll` has the outputs and gradients of `unroll`. Log a message if not.

    The comparison runs in training mode, to detect added dropout, and in float64, to exclude rounding errors.
    """
    model = copy.deepcopy(decoder).cpu().double().train()

    def compute_outputs_and_gradients(unroll: Callable[..., Tensor]) -> list[Tensor | None]:
        torch.default_generator.manual_seed(0)
        hidden_size = model.embedding.embedding_dim
        image = _sample_input(BATCH_SIZES[0], hidden_size).requires_grad_()
        guide = _sample_input(BATCH_SIZES[0], model.guide_width)
        embeddings = _sample_input(sum(BATCH_SIZES), hidden_size)
        outputs = unroll(model.word_input(embeddings), BATCH_SIZES, model.first_state(image, guide))
        inputs = [image, *(weight for weight in model.parameters() if weight.requires_grad)]
        return [outputs, *torch.autograd.grad(outputs.sin().sum(), inputs, allow_unused=True)]

    with torch.random.fork_rng(devices=[]):
        expected = compute_outputs_and_gradients(model.unroll)
        with suppress(Exception):  # an edited model, or another version of torch, can raise any exception
            actual = compute_outputs_and_gradients(model.fused_unroll)
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)
            return True
    log_message("`fused_unroll` does not match `advance`, so training runs `advance`, which is slower.")
    return False


def _sample_input(row_count: int, width: int) -> Tensor:
    return INPUT_SCALE * torch.randn(row_count, width, dtype=torch.float64)
