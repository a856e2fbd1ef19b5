"""guidecap.json: the version pin, which DVC tracks as a project's dependency on the installed code."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from guidecap.base.errors import UserError
from guidecap.runner.fingerprints import read_library_sources

PIN_FILE = Path("guidecap.json")


def compute_short_hash(*contents: bytes) -> str:
    return hashlib.sha256(b"\0".join(contents).replace(b"\r\n", b"\n")).hexdigest()[:12]


def compute_installed_pin() -> dict[str, str]:
    """Return the installed version and a hash of its code, since installs from git share a version."""
    sources = sorted(read_library_sources().items())
    return {
        "version": version("guidecap"),
        "code": compute_short_hash(*(file.encode() + content for file, content in sources)),
    }


def read_pin(project_directory: Path) -> dict[str, str]:
    pin_file = project_directory / PIN_FILE
    try:
        pin = json.loads(pin_file.read_bytes())
        Version(str(pin["version"]))  # raises InvalidVersion, a ValueError
        return {key: str(pin[key]) for key in ("version", "code", "dvc.yaml")}
    except ValueError, LookupError, TypeError:
        raise UserError(
            "the file is corrupt", location=pin_file, hint=f"Restore it with `git checkout {PIN_FILE}`."
        ) from None


def require_pinned_version() -> None:
    """Raise `UserError` unless the installed guidecap matches the pin in the working directory."""
    pin = read_pin(Path())
    installed_pin = compute_installed_pin()
    if not installed_pin.items() <= pin.items():
        raise UserError(
            f"This project is pinned to guidecap {pin['version']} (code {pin['code']}), but "
            f"{installed_pin['version']} (code {installed_pin['code']}) is installed",
            hint="Run `guidecap upgrade`, or install the pinned version.",
        )
