"""Which files of a repository or directory make up a transformers checkpoint."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHT_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
# One file, or an index and its shards.
WEIGHT_PATTERNS = [WEIGHTS_FILE, WEIGHT_INDEX_FILE, "model*-*.safetensors"]
# Used only without safetensors. transformers unpickles them with `weights_only`, which runs no code.
PICKLE_WEIGHT_PATTERNS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
# The configuration, the processor, the tokenizer, the chat template and any custom code.
METADATA_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]


def select_weight_files(file_names: list[str]) -> list[str]:
    """Return the weights in one format. Copies in other formats, such as ONNX, are left out."""
    return _match_names(file_names, WEIGHT_PATTERNS) or _match_names(file_names, PICKLE_WEIGHT_PATTERNS)


def select_metadata_files(file_names: list[str]) -> list[str]:
    return [name for name in _match_names(file_names, METADATA_PATTERNS) if not name.endswith(".index.json")]


def list_file_names(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir() if path.is_file()]


def _match_names(file_names: Iterable[str], patterns: list[str]) -> list[str]:
    """Return the sorted `file_names` that match one of `patterns`, except hidden and nested files."""
    visible_names = (name for name in file_names if "/" not in name and not name.startswith("."))
    return sorted(name for name in visible_names if any(fnmatch(name, pattern) for pattern in patterns))
