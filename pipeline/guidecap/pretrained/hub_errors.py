"""Translate a failed hub request into an error that states the cause and the fix."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from guidecap.base.errors import UserError


@contextmanager
def translate_hub_errors(repository: str, revision: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # huggingface_hub does not wrap the exceptions of its HTTP and Xet clients
        cause, hint = _describe_failure(error, revision)
        model_name = repository.rpartition("/")[2]
        raise UserError(
            f"The weights of {model_name} could not be fetched from huggingface.co/{repository}: {cause}",
            hint=hint,
        ) from error


def _describe_failure(error: BaseException, revision: str) -> tuple[str, str]:
    """Return a cause and a hint from the exception chain: most errors are wrapped in a cache miss."""
    chain = [error]
    while wrapped_error := chain[-1].__cause__:
        chain.append(wrapped_error)
    for chained_error in chain:
        if description := _describe_known_error(chained_error, revision):
            return description
    innermost_error = next(filter(str, reversed(chain)), error)  # that has a message
    return _summarize_error(innermost_error), "Check the network and any proxy setting, and run this again."


def _describe_known_error(error: BaseException, revision: str) -> tuple[str, str] | None:
    from huggingface_hub import constants, errors

    # The Xet client reports an OS error as text, with no errno.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return "the disk is full", f"Free space in {constants.HF_HUB_CACHE}, or set HF_HOME to another disk."
    match error:
        case errors.GatedRepoError():
            return "the model is gated", "Request access on that page, then run `hf auth login`."
        case errors.RepositoryNotFoundError():
            return "the model does not exist, or is private", "Correct the name, or run `hf auth login`."
        case errors.RevisionNotFoundError():
            return f'revision "{revision}" does not exist', "Correct it in params.yaml or models.lock."
        case errors.RemoteEntryNotFoundError():
            file_name = error.response.url.path.rpartition("/")[2]
            cause = f'revision "{revision}" has no {file_name}'
            return cause, "Choose a model or revision that has this file."
        case errors.OfflineModeIsEnabled():
            return "the model is not cached, and offline mode is enabled", "Unset HF_HUB_OFFLINE."
        case errors.HFValidationError():
            return _summarize_error(error), "Correct the name."
        case errors.HfHubHTTPError():
            cause = f"HTTP {error.response.status_code} {error.response.reason_phrase}"
            if error.server_message:
                cause += f" ({error.server_message})"
            if error.response.status_code in (401, 403):
                return cause, "Check the name, and your access with `hf auth whoami`."
            if error.response.status_code == 404:
                return cause, f'Check the name and revision "{revision}".'
            return cause, "Run this again later."
        case PermissionError():
            return _summarize_error(error), "Set HF_HOME to a writable directory."
    return None


def _summarize_error(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
