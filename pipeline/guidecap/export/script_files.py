"""Write an export's caption.py, and the configuration that it reads."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from guidecap.export.source import ExportSource
from guidecap.generation.params import DecodeParams
from guidecap.generation.search import Search
from guidecap.images.networks import Preprocessing

SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")
SUPPORT_FILE = "caption_support.py"
CONFIG_FILE = "caption_config.json"


def get_greedy_params(params: DecodeParams) -> DecodeParams:
    return params.model_copy(update={"beam": 1, "temperature": None, "top_p": None, "rerank": 0})


def describe_search(source: ExportSource) -> dict[str, Any]:
    """Return the configuration of the script's `GreedySearch`."""
    search = Search(source.model.vocabulary, get_greedy_params(source.manifest.decode))
    return {
        "forced_ids": search.forced_ids,
        "word_continuation_ids": search.word_continuation_ids,
        "max_length": len(search.log_omega) - 1,
        "constraints": search.constraints and asdict(search.constraints),
    }


def describe_resizing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the arguments of the script's `load_image`."""
    return {"size": preprocessing.size, "interpolation": preprocessing.interpolation}


def write_script(directory: Path, script_name: str, source: ExportSource, config: dict[str, Any]) -> None:
    shutil.copyfile(SCRIPT_DIRECTORY / script_name, directory / "caption.py")
    shutil.copyfile(SCRIPT_DIRECTORY / SUPPORT_FILE, directory / SUPPORT_FILE)
    vocabulary = source.model.vocabulary
    config = config | {
        "context_columns": vocabulary.context_columns,
        "search": describe_search(source),
        "separator": vocabulary.separator,
        "byte_level": vocabulary.byte_level,
        "tokens": vocabulary.tokens,
    }
    (directory / CONFIG_FILE).write_text(json.dumps(config) + "\n")  # indentation would triple its size
