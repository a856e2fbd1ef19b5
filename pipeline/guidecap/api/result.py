"""The result for one image, and its HTML representation in a notebook."""

import html
import os
from dataclasses import dataclass, field

from guidecap.base.errors import UserError
from guidecap.datasets.origin import HASH_FIELD, hash_text
from guidecap.generation.generator import Candidate
from guidecap.images.inputs import ImageInput, open_image
from guidecap.reporting.thumbnails import encode_data_url

THUMBNAIL_SIDE = 256
CANDIDATE_FIELDS = "caption", "log_probability", "score", "confidence"


@dataclass(frozen=True)
class CaptionResult:
    image: ImageInput
    candidates: list[Candidate] = field(default_factory=list)  # best first; samples in the order drawn
    retrieved: list[str] = field(default_factory=list)  # the training captions that guided a ret-glstm
    error: str | None = None  # why the image has no candidates
    # Whether the image is unlike any training image. None if the captioner has no outlier detector.
    out_of_distribution: bool | None = None
    rerank_model: str | None = None  # the image-text model that ordered `candidates`
    keywords: list[str] = field(default_factory=list)  # those of a keyword guide, likeliest first
    # Set if `image` cannot be read again: an open file, or a buffer that a generator may have reused.
    thumbnail_url: str | None = field(default=None, repr=False, compare=False)

    @property
    def confidence(self) -> float | None:
        """The best caption's confidence, from 0 to 1; 0 if `out_of_distribution`; None before format 4."""
        return self.candidates[0].confidence if self.candidates else None

    def build_record(self, include_candidates: bool, explanation_field: str | None) -> dict[str, object]:
        """Return the JSON fields that `caption --format jsonl` and `POST /caption` share."""
        caption = self.candidates[0].caption
        record: dict[str, object] = {
            "caption": caption,
            HASH_FIELD: hash_text(caption),
            "confidence": self.confidence,
            "out_of_distribution": self.out_of_distribution,
        }
        if include_candidates:
            record["candidates"] = [
                {name: getattr(candidate, name) for name in CANDIDATE_FIELDS} for candidate in self.candidates
            ]
        if explanation_field:
            record[explanation_field] = getattr(self, explanation_field)
        return record

    def _repr_html_(self) -> str:
        """Return the thumbnail beside the captions, or the error. IPython and marimo call this."""
        lines = [] if self.error is None else [f"<b>Error:</b> {_escape_text(self.error)}"]
        for rank, candidate in enumerate(self.candidates):
            caption = _escape_text(candidate.caption)
            line = caption if rank else f"<b>{caption}</b>"
            if candidate.confidence is not None:
                line += f" <small>confidence {candidate.confidence:.2f}</small>"
            lines.append(line)
        if self.out_of_distribution:
            lines.append("<small>Out of distribution: unlike any training image.</small>")
        if isinstance(self.image, str | os.PathLike):
            lines.append(f"<small>{_escape_text(self.image)}</small>")
        url = self.thumbnail_url or (None if self.error else create_thumbnail_url(self.image))
        image_element = f'<img src="{url}" alt="">' if url else ""
        text = "".join(f'<div dir="auto">{line}</div>' for line in lines)
        # The classes stop MathJax 2 and 3 from typesetting the text between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="display: flex; gap: 1em; align-items: center">'
            f"{image_element}<div>{text}</div></div>"
        )


def create_thumbnail_url(image: ImageInput) -> str | None:
    """Return a data URL, or None if `image` cannot be read."""
    try:
        with open_image(image, THUMBNAIL_SIDE) as rgb_image:
            return encode_data_url(rgb_image, THUMBNAIL_SIDE)
    except UserError:
        return None


def _escape_text(value: object) -> str:
    """Escape HTML, and the surrogates of an undecodable file name, which a notebook cannot store."""
    return html.escape(str(value).encode(errors="backslashreplace").decode())
