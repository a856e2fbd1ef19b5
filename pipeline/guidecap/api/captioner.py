"""The Python API: `Captioner.load("data/captioner").caption(["photo.jpg"])`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from guidecap.api.result import CaptionResult, create_thumbnail_url
from guidecap.api.staleness import find_captioner_stale_reason
from guidecap.base.errors import Parameter, UserError
from guidecap.base.schema import parse_params
from guidecap.captioner.bundle import Bundle
from guidecap.captioner.context import CONTEXT, Context, encode_context
from guidecap.captioner.images import EmbeddedImage, embed_with_backbones
from guidecap.captioner.inference import CandidateGenerator
from guidecap.generation.generator import Candidate
from guidecap.generation.params import DecodeParams
from guidecap.images.backbone import Embedding
from guidecap.images.inputs import ImageInput, ensure_image_iterable, format_image_name

MIN_SEARCH_BATCH_SIZE = 8  # with fewer images, a large decoder is limited by reading its weights


type ContextArgument = Context | Iterable[Context] | None  # one for all images, or one for each


class Captioner(Bundle):
    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] = "data/captioner",
        *,
        trust_code: bool = False,
        allow_stale: bool = False,
    ) -> Self:
        """Load the directory that the `export` stage wrote, or raise `UserError`.

        `trust_code` allows another user's custom decoder to run. `allow_stale` loads a project's captioner
        although the project has changed since the export.
        """
        with ThreadPoolExecutor(1) as executor:
            stale_check = None if allow_stale else executor.submit(find_captioner_stale_reason, Path(path))
            try:
                return cls.load_directory(Path(path), trust_code)
            finally:  # staleness takes precedence, since it can cause any other loading error
                if stale_check and (reason := stale_check.result()):
                    raise UserError(
                        f"the captioner is out of date: {reason}",
                        location=path,
                        hint=f"Run `dvc repro export`, or use it as it is with --model {path} "
                        "(in Python, allow_stale=True).",
                    ) from None

    @property
    def batch_size(self) -> int:
        """The number of images that are captioned together."""
        return max(self.backbone.batch_size, MIN_SEARCH_BATCH_SIZE)

    @property
    def context_columns(self) -> list[str]:
        """The `dataset.context_columns` that the captioner was trained with."""
        return self.model.vocabulary.context_columns

    @property
    def explanation_field(self) -> str:
        """The field of a `CaptionResult` that holds the texts that guided the decoder."""
        return self.guide.explanation_field or "retrieved"

    def caption(
        self, images: ImageInput | Iterable[ImageInput], *, context: ContextArgument = None, **decode: object
    ) -> list[str]:
        """Return a caption for each image. Keywords override the `decode` section: `beam=1`, `top_p=0.9`.

        `context` is a mapping such as `{"brand": "Puma"}`, or an iterable of one mapping per image.
        """
        captions = []
        for number, (image, outcome) in enumerate(self._generate_outcomes(images, 1, context, decode), 1):
            if isinstance(outcome, UserError):
                image_name = format_image_name(image, number)
                raise UserError(outcome.cause_text, location=image_name, hint=outcome.hint_text)
            captions.append(outcome.candidates[0].caption)
        return captions

    def stream(
        self,
        images: ImageInput | Iterable[ImageInput],
        best: int = 1,
        *,
        context: ContextArgument = None,
        **decode: object,
    ) -> Iterator[CaptionResult]:
        """Yield a result with `best` candidates for each image, in order and in bounded memory.

        An invalid image gets a result with an `error`, and does not stop the others.
        """
        for image, outcome in self._generate_outcomes(images, best, context, decode):
            if isinstance(outcome, UserError):
                yield CaptionResult(image, error=str(outcome).removesuffix("."))
            else:
                yield outcome

    def _generate_outcomes(
        self,
        images: ImageInput | Iterable[ImageInput],
        candidate_count: int,
        context: ContextArgument,
        overrides: dict[str, object],
    ) -> Iterator[tuple[ImageInput, CaptionResult | UserError]]:
        """Yield each image with its result, or with the error in it or in its context."""
        generator = CandidateGenerator(self, self.resolve_decode_params(overrides), candidate_count)
        images = ensure_image_iterable(images)
        if isinstance(context, list | tuple) and isinstance(images, Sequence) and len(context) != len(images):
            raise UserError(t"{CONTEXT} has {len(context):,} entries for {len(images):,} images")
        rows = self._attach_contexts(embed_with_backbones(generator.backbones, images), context)
        for batch in itertools.batched(rows, self.batch_size, strict=False):
            valid_rows = [(row.outcome, ids) for row, ids in batch if not isinstance(row.outcome, UserError)]
            outputs: Iterator[tuple[list[Candidate], list[str]]] = iter([])
            if valid_rows:
                embeddings, context_ids = zip(*valid_rows, strict=True)
                outputs = generator(*zip(*embeddings, strict=True), context_ids=context_ids)
            for (image, snapshot, outcome), _ in batch:
                if isinstance(outcome, UserError):
                    yield image, outcome
                    continue
                candidates, texts = next(outputs)
                fields: dict[str, Any] = {self.explanation_field: texts}
                if not (snapshot is image or isinstance(snapshot, UserError)):
                    fields["thumbnail_url"] = create_thumbnail_url(snapshot)
                result = CaptionResult(image, candidates, rerank_model=generator.rerank_model, **fields)
                yield image, self._flag_outlier(result, outcome[0])

    def _attach_contexts(
        self, embedded_images: Iterable[EmbeddedImage], context: ContextArgument
    ) -> Iterator[tuple[EmbeddedImage, list[int]]]:
        """Yield each image with its context's token ids. An invalid one of many fails only its image."""
        if isinstance(context, Mapping | str) or not isinstance(context, Iterable):
            token_ids = encode_context(self.model, cast(Context | None, context))
            yield from ((embedded_image, token_ids) for embedded_image in embedded_images)
            return
        for embedded_image, image_context in itertools.zip_longest(embedded_images, context, fillvalue=...):
            if embedded_image is ... or image_context is ...:
                comparison = "more" if embedded_image is ... else "fewer"
                raise UserError(t"{CONTEXT} has {comparison} entries than there are images")
            try:
                token_ids = encode_context(self.model, image_context)
            except UserError as error:
                yield embedded_image._replace(outcome=error), []
            else:
                yield embedded_image, token_ids

    def _flag_outlier(self, result: CaptionResult, embedding: Embedding) -> CaptionResult:
        if not self.outlier_detector:
            return result
        (is_outlier,) = self.outlier_detector.flag_features(embedding.features[None])
        if is_outlier:  # the calibration does not apply: a wrong caption can be as probable as any other
            candidates = [replace(candidate, confidence=0.0) for candidate in result.candidates]
            result = replace(result, candidates=candidates)
        return replace(result, out_of_distribution=is_outlier)

    def resolve_decode_params(self, overrides: Mapping[str, object]) -> DecodeParams:
        """Apply `overrides`. A `beam` selects search, even if the captioner was exported to sample."""
        overrides = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in overrides.items()
        }
        search_values = {"temperature": None, "top_p": None} if "beam" in overrides else {}
        params = parse_params(DecodeParams, self.decode_params.model_dump() | search_values | overrides)
        sampling_names = t"{Parameter('temperature')} or {Parameter('top_p')}"
        if params.is_sampling and "beam" in overrides:
            raise UserError(
                t"{Parameter('beam')} is for search, and " + sampling_names + t" for sampling",
                hint="Set only one.",
            )
        if not params.is_sampling and "seed" in overrides:
            raise UserError(
                t"{Parameter('seed')} is set, but beam search has no randomness to seed",
                hint=t"Set " + sampling_names + t" to sample.",
            )
        return params
