"""The exception that users see without a traceback, and how each interface formats it."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from string.templatelib import Template, convert

# The last two ranges reorder the characters of a line.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# torch reports a failed allocation as a RuntimeError.
OUT_OF_MEMORY_MESSAGE = re.compile("allocate memory|not enough memory|out of memory|bad_alloc")
MAX_LISTED_ERRORS = 100

type Text = str | Template


class Parameter(str):
    """A dotted parameter name inside a template string, which an interface may replace with its own name.

    `t"Set {Parameter('dataset.encoding')}=cp1252."` reads `Set --encoding=cp1252.` in a command.
    """


class UserError(Exception):
    """An error that the user can correct. Its message is `location: cause. hint`.

    `location` is a file, line or run. `cause` has no final period. `hint` is a sentence that gives the fix.
    """

    def __init__(self, cause: Text, *, location: object = None, hint: Text | None = None) -> None:
        super().__init__(cause)
        self.cause_text = cause
        self.hint_text = hint or ""
        self.location = None if location is None else str(location)

    @property
    def cause(self) -> str:
        return format_text(self.cause_text)

    @property
    def hint(self) -> str:
        return format_text(self.hint_text)

    @property
    def parameter(self) -> str | None:
        """The first parameter that the cause or the hint names."""
        templates = (text for text in (self.cause_text, self.hint_text) if isinstance(text, Template))
        values = (value for template in templates for value in template.values)
        return next((str(value) for value in values if isinstance(value, Parameter)), None)

    def format_message(self, parameter_names: Mapping[str, str] | None = None) -> str:
        """Return the message, with each `Parameter` that `parameter_names` maps replaced."""
        prefix = f"{self.location}: " if self.location else ""
        cause = format_text(self.cause_text, parameter_names).removesuffix(".")
        return f"{prefix}{cause}. {format_text(self.hint_text, parameter_names)}".rstrip()

    def __str__(self) -> str:
        return self.format_message()


class UserErrorGroup(UserError):
    """Several errors that are reported together, one per line, followed by a `hint` that applies to all."""

    def __init__(self, errors: Sequence[UserError], *, hint: Text | None = None) -> None:
        super().__init__(errors[0].cause_text, location=errors[0].location, hint=hint)
        self.errors = list(errors)

    def format_message(self, parameter_names: Mapping[str, str] | None = None) -> str:
        lines = [error.format_message(parameter_names) for error in self.errors[:MAX_LISTED_ERRORS]]
        if len(self.errors) > MAX_LISTED_ERRORS:
            lines.append(f"... and {len(self.errors) - MAX_LISTED_ERRORS:,} more.")
        return "\n".join([*lines, format_text(self.hint_text, parameter_names)]).rstrip()


def format_text(text: Text, parameter_names: Mapping[str, str] | None = None) -> str:
    """Render a template as an f-string would, except for the parameters that `parameter_names` maps."""
    if isinstance(text, str):
        return text
    parts = []
    for part in text:
        if isinstance(part, str):
            parts.append(part)
        elif isinstance(part.value, Parameter):
            parts.append((parameter_names or {}).get(part.value, part.value))
        else:
            parts.append(format(convert(part.value, part.conversion), part.format_spec))
    return "".join(parts)


def format_choices(choices: Iterable[object]) -> str:
    """Join `choices` as `a, b or c`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def escape_control_characters(value: object) -> str:
    """Return `value` on one line, with control characters escaped: a terminal would execute them."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def escape_lines(text: object) -> str:
    """Apply `escape_control_characters` to each line of `text`."""
    return "\n".join(map(escape_control_characters, str(text).split("\n")))


@contextmanager
def exit_on_error(parameter_names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Exit with a message, and no traceback, on any error that is not a bug in guidecap.

    `parameter_names` maps parameters to the command-line options that replace them in the message.
    """
    try:
        yield
    except UserError as error:
        sys.exit(escape_lines(error.format_message(parameter_names)))
    except OSError as error:
        sys.exit(escape_lines(f"{error.filename}: {error.strerror}." if error.filename else error))
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or OUT_OF_MEMORY_MESSAGE.search(str(error))):
            raise
        sys.exit("Out of memory. Close other programs, or choose a smaller model, batch or beam.")
    except KeyboardInterrupt:
        sys.exit(130)
