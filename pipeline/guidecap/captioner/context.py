"""Validate and tokenize the context of a new image, as the `dataset` and `text` stages do for training."""

import math
from collections.abc import Iterable, Mapping

from guidecap.base.errors import Parameter, UserError, format_choices
from guidecap.datasets.context import MAX_CONTEXT_LENGTH, format_context
from guidecap.decoders.prompts import PromptedDecoder
from guidecap.decoders.trained import TrainedModel

CONTEXT = Parameter("context")

type Context = Mapping[str, object]  # a value for each of some context columns


def parse_context_assignments(assignments: Iterable[str] | None) -> dict[str, str] | None:
    """Parse `COLUMN=VALUE` strings. Return None if there are none."""
    context = {}
    for assignment in assignments or ():
        column, separator, value = assignment.partition("=")
        if not separator:
            raise UserError(t'{CONTEXT} "{assignment}" has no "="', hint="Write COLUMN=VALUE: brand=Puma.")
        if column in context:
            raise UserError(t'{CONTEXT} sets the column "{column}" twice')
        context[column] = value
    return context or None


def encode_context(model: TrainedModel, context: Context | None) -> list[int]:
    """Return the token ids of `context`. A column that it omits is treated as an empty cell in training."""
    columns = model.vocabulary.context_columns
    _validate_columns(context, columns)
    if not context:
        return []
    text = format_context({column: _format_value(context.get(column)) for column in columns})
    if len(text) > MAX_CONTEXT_LENGTH:
        raise UserError(t"{CONTEXT} has {len(text):,} characters, and the limit is {MAX_CONTEXT_LENGTH}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(t"{CONTEXT} is not valid Unicode text") from None
    decoder = model.members[0]
    if not isinstance(decoder, PromptedDecoder):
        raise UserError(t'the decoder "{model.name}" cannot use {CONTEXT}')
    return decoder.encode_texts([text])[0] if text else []


def _validate_columns(context: Context | None, columns: list[str]) -> None:
    if context is None:
        if columns:  # a model that has always read a brand would invent one
            raise UserError(
                t"This captioner was trained with context, but {CONTEXT} is not set",
                hint=f"Give a value for {format_choices(columns)}. An empty value means that it is unknown.",
            )
    elif not isinstance(context, Mapping):
        raise UserError(t"{CONTEXT} must map column names to values, but has type {type(context).__name__}")
    elif context and not columns:
        raise UserError(
            t"{CONTEXT} is set, but this captioner was trained without context",
            hint="Omit it, or train a pretrained decoder with dataset.context_columns.",
        )
    elif unknown_columns := [column for column in context if column not in columns]:
        raise UserError(
            t'{CONTEXT} has the unknown column "{unknown_columns[0]}"', hint=f"Use {format_choices(columns)}."
        )


def _format_value(value: object) -> str:
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell
    return "" if is_missing else str(value)
