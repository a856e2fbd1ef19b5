"""The options of `caption` and `serve` that determine the captions."""

from typing import Annotated

import typer

Beam = Annotated[int | None, typer.Option(min=1, help="1 is greedy search.  [default: as exported]")]
LengthNorm = Annotated[
    str | None,
    typer.Option(help="none, polynomial, min-hinge, max-hinge or gaussian.  [default: as exported]"),
]
MaxLength = Annotated[int | None, typer.Option(min=1, help="In tokens.  [default: as exported]")]
Temperature = Annotated[
    float | None, typer.Option(min=0, max=10, help="Sample instead of searching; 0 is greedy.")
]
TopP = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Sample from the likeliest tokens, up to this probability (above 0)."),
]
Seed = Annotated[int | None, typer.Option(min=0, help="The seed for sampling.")]
Prefix = Annotated[str | None, typer.Option(help="The first words of every caption.")]
ContextAssignments = Annotated[
    list[str] | None,
    typer.Option(
        "--context", metavar="COLUMN=VALUE", help="A value of dataset.context_columns. Repeat it for each."
    ),
]

DECODE_PARAMETERS = "beam", "length_norm", "max_length", "temperature", "top_p", "seed", "prefix"
# The parameters that the options replace in error messages.
OPTION_NAMES = {name: f"--{name.replace('_', '-')}" for name in [*DECODE_PARAMETERS, "context"]}


def collect_overrides(*values: object) -> dict[str, object]:
    """Return the options that are set, by name. `values` are in the order of `DECODE_PARAMETERS`."""
    return {name: value for name, value in zip(DECODE_PARAMETERS, values, strict=True) if value is not None}
