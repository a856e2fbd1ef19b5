"""Render a self-contained HTML file, with inline style, script, data and images."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from guidecap.scoring.baselines import BASELINE_LABELS
from guidecap.scoring.statistics import METRICS

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
SCRIPT_NAMES = "search.js", "gallery.js"
KEYWORD_OUTCOMES = "missed", "invented", "correct"
MAX_CARD_COUNT = 5000  # COCO's complete val split would produce a page of hundreds of megabytes


class Card(TypedDict):
    """One image in the gallery. templates/gallery.js reads these keys."""

    id: str
    thumbnail: str | None  # a data URL
    score: float  # the gallery's sort key
    captions: list[tuple[str, float]]  # one per run, with its score in the ranking metric
    references: list[str]
    retrieved: list[str]
    confidence: NotRequired[float | None]
    attentionMaps: NotRequired[Sequence[Sequence[str]]]  # in the format of generation/attention.py
    keywords: NotRequired[dict[str, list[str]]]  # by outcome


def subsample_evenly[T](items: Sequence[T]) -> list[T]:
    """Return at most `MAX_CARD_COUNT` evenly spaced `items`, including the first and the last."""
    if len(items) <= MAX_CARD_COUNT:
        return list(items)
    return [items[index * (len(items) - 1) // (MAX_CARD_COUNT - 1)] for index in range(MAX_CARD_COUNT)]


def add_card_keywords(cards: Sequence[Card], keyword_summary: Mapping[str, Any]) -> None:
    """Set each card's "keywords" from a result of `summarize_keywords`, which may be empty."""
    cards_by_id = {card["id"]: card for card in cards}
    for row in keyword_summary.get("keywords", ()):
        for outcome in KEYWORD_OUTCOMES:
            for card in filter(None, (cards_by_id.get(str(image_id)) for image_id in row[outcome])):
                card.setdefault("keywords", {}).setdefault(outcome, []).append(row["keyword"])


def render_page(template_name: str, **context: object) -> bytes:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["format_count"] = "{:,}".format
    environment.globals.update(
        metrics=METRICS, baseline_labels=BASELINE_LABELS, keyword_outcomes=KEYWORD_OUTCOMES
    )
    # The Content Security Policy allows only the script with this hash and no requests, for any caption text.
    script = "\n".join((TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8") for name in SCRIPT_NAMES)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    html = environment.get_template(template_name).render(context, script=script, script_hash=script_hash)
    return html.encode(errors="backslashreplace")  # a file name may not be valid Unicode
