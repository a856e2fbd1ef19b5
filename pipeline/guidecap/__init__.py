"""Caption images with an exported model: `Captioner.load("data/captioner").caption(["dog.jpg"])`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from guidecap.api.captioner import Captioner
    from guidecap.base.errors import UserError

__all__ = ["Captioner", "UserError"]

_MODULES_BY_NAME = {"Captioner": "guidecap.api.captioner", "UserError": "guidecap.base.errors"}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, because the command imports this package and must not wait for torch."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)
