"""The length normalizations of Jia et al., section 4.3."""

import math

from guidecap.generation.params import DecodeParams

MIN_DEVIATION = 0.5  # in tokens; all training captions may have the same length


def compute_log_omega(length: int, params: DecodeParams, mean: float, deviation: float) -> float:
    """Return the log of the divisor in eq. 15, since the Gaussian underflows far from its mean.

    `length` includes the end token. `mean` and `deviation` describe the lengths of the training captions.
    """
    match params.length_norm:
        case "none":
            return 0.0
        case "polynomial":
            return params.power * math.log(length)
        case "min-hinge":
            return math.log(min(length, mean))
        case "max-hinge":
            return math.log(max(length, mean))
        case "gaussian" | None:
            return -0.5 * ((length - mean) / max(deviation, MIN_DEVIATION)) ** 2


def compute_cost(log_probability: float, log_omega: float) -> float:
    """Return log(-log_probability / Omega), by which hypotheses are ranked. Lower is better."""
    return (math.log(-log_probability) if log_probability else -math.inf) - log_omega
