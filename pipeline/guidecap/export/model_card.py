"""Write an export's README.md. It contains no path, no dataset name and no caption."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from tabulate import tabulate

from guidecap.base.files import read_json
from guidecap.captioner.training_sketches import ImageSketches
from guidecap.export.report import ValidationReport
from guidecap.export.script_files import CONFIG_FILE
from guidecap.pretrained.hub import TINY_RANDOM
from guidecap.pretrained.local_checkpoints import is_local_reference
from guidecap.scoring.baselines import BASELINE_LABELS
from guidecap.scoring.statistics import FAST_METRICS, METRICS


def write_model_card(
    directory: Path,
    format_name: str,
    captioner_directory: Path,
    guide_kind: str,
    metrics: dict[str, Any] | None,
    report: ValidationReport,
) -> None:
    """`metrics` is the project's record of the captioner, or None if there is no current one."""
    metadata = read_json(captioner_directory / "model.json")
    base_name = metadata.get("base", {}).get("name")
    sketches = ImageSketches.load(captioner_directory)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("guidecap.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["table"] = _format_table
    environment.filters["literal"] = json.dumps  # one line, so a user's text cannot end its code block
    text = environment.get_template("model_card.md.jinja").render(
        format=format_name,
        is_pretrained=bool(base_name),
        hub_name=None
        if not base_name or base_name == TINY_RANDOM or is_local_reference(base_name)
        else base_name,
        model_name=metadata["params"]["model"],
        member_count=metadata["members"],
        guide_kind=guide_kind,
        config=read_json(directory / CONFIG_FILE),
        has_onnx_guide=(directory / "guide.onnx").exists(),
        report=report,
        metrics=metrics,
        score_rows=_build_score_rows(metrics) if metrics else None,
        distinct_image_count=len(sketches.sketches) if sketches else None,
    )
    (directory / "README.md").write_text(text, encoding="utf-8", newline="\n")


def _build_score_rows(metrics: dict[str, Any]) -> list[list[str]]:
    rows = [["", *(METRICS[metric] for metric in FAST_METRICS)]]
    for split, baselines in metrics["baselines"].items():
        scores_by_label = {"this model": metrics["scores"][split]}
        scores_by_label |= {
            label: baselines[name] for name, label in BASELINE_LABELS.items() if name in baselines
        }
        for label, scores in scores_by_label.items():
            rows.append([f"{split}: {label}", *(f"{scores[metric]:.2f}" for metric in FAST_METRICS)])
    return rows


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    return tabulate(
        rows, "firstrow", tablefmt="pipe", disable_numparse=True, colglobalalign="right", colalign=["left"]
    )
