"""Compare each way of running a checkpoint with the stock model, so that no architecture is mistrained."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from guidecap.base.errors import UserError
from guidecap.pretrained.auto_model import translate_model_errors
from guidecap.pretrained.continuations import CachedContinuation, Continuation, Prompt, append_caption
from guidecap.pretrained.prompt_template import PromptTemplate
from guidecap.pretrained.vision_cache import VisionCache, pad_to_square

PROBE_WORDS = "red shoe"
PROBE_CAPTIONS = ["A dog runs on the grass", "Two old men in a boat"]
PROBE_TOKEN_COUNT = 4
MAX_RELATIVE_ERROR = 2e-3  # of the logits, in the L2 norm


class ContinuationClasses(NamedTuple):
    search: type[Continuation]
    training: type[Continuation]


class Verifier:
    """Runs a fixed image and prompt, with two captions. Construct it before the adapters change."""

    @torch.no_grad()
    def __init__(self, vision_cache: VisionCache, template: PromptTemplate) -> None:
        self.vision_cache = vision_cache
        self.template = template
        self.checkpoint = template.processor.checkpoint
        self.image = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8))
        tokenizer = template.processor.tokenizer
        checkpoint_ids = torch.tensor(tokenizer.checkpoint_token_ids)
        caption_ids = [
            token_ids[:PROBE_TOKEN_COUNT] for token_ids in tokenizer.encode_answers(PROBE_CAPTIONS)
        ]
        self.caption_ids = checkpoint_ids[torch.tensor(caption_ids)]
        inputs = template.insert_tokens(checkpoint_ids[tokenizer.encode_continuations([PROBE_WORDS])[0]])
        with translate_model_errors(self.checkpoint, "guidecap cannot run this architecture"):
            self.grid = pad_to_square(vision_cache.encode_image(self.image))
            self.prompt = Prompt(vision_cache.restore_inputs(inputs, self.grid))
            self.logits = Continuation(vision_cache.network, self.prompt).score_captions(
                self.caption_ids[-1:]
            )

    @torch.no_grad()
    def select_continuations(self) -> ContinuationClasses:
        """Use a key-value cache wherever it gives the logits of the whole sequence."""
        classes = ContinuationClasses(search=Continuation, training=Continuation)
        with suppress(UserError), translate_model_errors(self.checkpoint, "its cache fails"):
            if not self._is_close(self._run_steps(CachedContinuation)):
                return classes
            classes = classes._replace(search=CachedContinuation)
            continuation = CachedContinuation(self.vision_cache.network, self.prompt)
            logits = continuation.score_captions(self.caption_ids)[-1:]
            if self._is_close(logits) and continuation.is_differentiable():
                classes = classes._replace(training=CachedContinuation)
        return classes

    @torch.no_grad()
    def require_stock_logits(self, classes: ContinuationClasses) -> None:
        """Raise `UserError` unless training and search give the logits of `model(**processor(...))`.

        Search sees no later token, so this also rejects a model that lets a caption attend to its future.
        """
        model = self.vision_cache.model
        with translate_model_errors(self.checkpoint, "guidecap cannot run this architecture"):
            inputs = self.template.encode_text(self.image, PROBE_WORDS)
            outputs = model(**append_caption(model, inputs, self.caption_ids[-1]), use_cache=False)
            stock_logits = outputs.logits[:, -self.logits.shape[1] :]
            is_verified = self._is_close(stock_logits) and self._is_close(self._run_steps(classes.search))
        if not is_verified:
            raise UserError(
                f"guidecap does not reproduce the logits of this {model.config.model_type} model in "
                "transformers, so it cannot tune it",
                location=self.checkpoint.name,
                hint="Choose a checkpoint of another architecture.",
            )
        if not self.grid.half().isfinite().all():
            raise UserError("its image features overflow float16", location=self.checkpoint.name)

    def _run_steps(self, continuation_class: type[Continuation]) -> Tensor:
        """Return the last caption's logits, computed as search does. The two rows swap at each step."""
        continuation = continuation_class(self.vision_cache.network, self.prompt)
        step_logits = [continuation.run_prompt()[0]]
        parents = torch.tensor([0, 0])
        caption_order = torch.tensor([0, 1])
        for token_ids in self.caption_ids.split(1, dim=1):
            logits = continuation.extend_rows(parents, token_ids[caption_order])
            step_logits.append(logits[caption_order.argmax()])
            parents = torch.tensor([1, 0])
            caption_order = caption_order.flip(0)
        return torch.cat(step_logits)[None]

    def _is_close(self, logits: Tensor) -> bool:
        scale = (self.logits - self.logits.mean(2, keepdim=True)).norm()
        return logits.shape == self.logits.shape and bool(
            (logits - self.logits).norm() <= MAX_RELATIVE_ERROR * scale
        )
