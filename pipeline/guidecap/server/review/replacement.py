"""Search and replace in saved captions. It never saves a draft, and an accepted draft remains one."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from guidecap.datasets.corrections import Correction, Origin, Update, normalize_caption
from guidecap.server.review.catalog import ImageState, validate_caption


class ReplacementRule(BaseModel):
    """Both texts are literal."""

    search: str = Field(min_length=1, max_length=1000)
    replacement: str = Field(max_length=1000)
    whole_words: bool = True
    match_case: bool = False

    def compile_pattern(self) -> re.Pattern[str]:
        pattern = f"({re.escape(self.search)})"
        if self.whole_words:  # only an end of `search` that is part of a word needs a boundary
            pattern = rf"(?:(?<!\w)|(?!\w)){pattern}(?:(?!\w)|(?<!\w))"
        return re.compile(pattern, re.NOFLAG if self.match_case else re.IGNORECASE)


class Match(NamedTuple):
    name: str  # of the image
    segments: list[str]  # of the caption; those at odd indices are replaced


@dataclass(frozen=True)
class ReplacementPlan:
    updates: list[Update]
    matches: list[Match]  # one per changed caption

    def compute_digest(self) -> str:
        return hashlib.sha256(repr(self.updates).encode()).hexdigest()


def plan_replacement(states: Iterable[ImageState], rule: ReplacementRule) -> ReplacementPlan:
    pattern = rule.compile_pattern()
    plan = ReplacementPlan([], [])
    for state in states:
        new_texts = {}
        for text in filter(pattern.search, state.origin_by_text):
            segments = pattern.split(text)
            new_text = normalize_caption(rule.replacement.join(segments[::2]))
            if new_text != text:
                validate_caption(new_text, state.image.name)
                new_texts[text] = new_text
                plan.matches.append(Match(state.image.name, segments))
        if new_texts:
            plan.updates.append(state.create_update(_replace_texts(state, new_texts)))
    return plan


def _replace_texts(state: ImageState, new_texts: dict[str, str]) -> list[Correction]:
    """Return the corrections of `state`, with each caption that is a key of `new_texts` changed."""
    unreviewed: Literal[True] | None = None if state.is_reviewed else True
    corrections = []
    for correction in state.corrections:
        if correction.text in new_texts:
            origin = correction.resolve_origin()
            fields = {
                "text": new_texts[correction.text],
                "origin": Origin.WRITTEN if origin == Origin.CONFIRMED else origin,
                "unreviewed": unreviewed,
            }
            correction = correction.model_copy(update=fields)
        corrections.append(correction)
    replaced_originals = {correction.replaces for correction in state.corrections}
    for original in dict.fromkeys(state.image.captions):
        new_text = new_texts.get(normalize_caption(original))
        if new_text and original not in replaced_originals:
            corrections.append(
                Correction(text=new_text, origin=Origin.WRITTEN, replaces=original, unreviewed=unreviewed)
            )
    return corrections
