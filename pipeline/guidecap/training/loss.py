"""The cross-entropy loss and its gradient, with fewer passes over memory than torch's implementation."""

import torch
from torch import Tensor


def backpropagate_cross_entropy(
    logits: Tensor, targets: Tensor, weight: Tensor | float, label_smoothing: float = 0.0
) -> Tensor:
    """Backpropagate the weighted, label-smoothed cross-entropy, and return the sum of the plain one.

    The gradient is the softmax minus the target distribution, so it is the only allocation of the size of
    `logits`. `weight` is a scalar, or has shape (tokens, 1).
    """
    gradient = logits.detach().softmax(1)
    target_indices = targets[:, None]
    target_probabilities = gradient.gather(1, target_indices).float()
    gradient.scatter_(1, target_indices, (target_probabilities - (1 - label_smoothing)).to(gradient.dtype))
    uniform_probability = label_smoothing / logits.shape[1]
    if isinstance(weight, Tensor):
        gradient.sub_(uniform_probability).mul_(weight)
    else:  # the same computation in one pass
        offset = gradient.new_full(gradient.shape[1:], -uniform_probability * weight)
        torch.add(offset, gradient, alpha=weight, out=gradient)
    logits.backward(gradient)
    return -target_probabilities.clamp_min(torch.finfo().tiny).log().sum()
