"""Creates torch's optimizers and learning-rate schedulers from the `train` parameters."""

import math

from torch import nn, optim
from torch.optim.lr_scheduler import ConstantLR, LinearLR, LRScheduler, OneCycleLR

from guidecap.training.params import TrainParams

WARMUP_FRACTION = 0.3  # of the steps of a one-cycle schedule
AVERAGED_WARMUP_STEP_COUNT = 10


def get_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def create_optimizer(model: nn.Module, learning_rate: float, params: TrainParams) -> optim.Optimizer:
    parameters = get_trainable_parameters(model)
    if params.optimizer == "adamw":
        return optim.AdamW(parameters, learning_rate, weight_decay=params.weight_decay, fused=True)
    # NeuralTalk's epsilon of 1e-8 is inside the square root, and torch's `eps` is outside it.
    return optim.RMSprop(parameters, learning_rate, alpha=0.999, eps=1e-4, weight_decay=params.weight_decay)


def create_scheduler(optimizer: optim.Optimizer, step_count: int, schedule: str) -> LRScheduler:
    """Return the scheduler for the value `schedule` of `train.schedule`. Only one-cycle uses `step_count`."""
    if schedule == "constant":
        return ConstantLR(optimizer, factor=1)
    if schedule == "averaged":
        return LinearLR(optimizer, 1 / AVERAGED_WARMUP_STEP_COUNT, total_iters=AVERAGED_WARMUP_STEP_COUNT - 1)
    # torch counts steps from 1, and would run the last step with a learning rate of zero.
    total_steps = step_count + 1
    return OneCycleLR(
        optimizer,
        max_lr=optimizer.defaults["lr"],
        total_steps=total_steps,
        pct_start=(WARMUP_FRACTION * step_count + 1) / total_steps,
        cycle_momentum=False,
        final_div_factor=math.inf,
    )
