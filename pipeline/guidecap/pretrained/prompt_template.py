"""A checkpoint's tokenized prompt, into which each image's context and guide are inserted."""

from PIL import Image
from torch import Tensor

from guidecap.base.errors import UserError
from guidecap.pretrained.chat_processor import MARKER_WORD, ChatProcessor, ModelInputs, splice_tokens
from guidecap.pretrained.vision_cache import drop_pixel_inputs, move_inputs

DEFAULT_INSTRUCTION = "Write a short caption."


class PromptTemplate:
    """Inserts token ids rather than text, so that no context can spell a special token."""

    def __init__(self, processor: ChatProcessor, instruction: str | None, start_token_id: int | None) -> None:
        """`start_token_id`, if set, replaces the tokenizer's first token."""
        self.processor = processor
        self.start_token_id = start_token_id
        self.instruction = instruction or (DEFAULT_INSTRUCTION if processor.has_chat_template else "")
        # Without a chat template, nothing else separates the inserted words from the caption.
        self.insertion_end = "" if processor.has_chat_template else "."
        self._plain_inputs = drop_pixel_inputs(self.encode_text(processor.blank_image, ""))
        self._marked_inputs = drop_pixel_inputs(self.encode_text(processor.blank_image, MARKER_WORD))

        (marker_ids,) = processor.tokenizer.encode_continuations([MARKER_WORD])
        marker_ids = [processor.tokenizer.checkpoint_token_ids[token_id] for token_id in marker_ids]
        prompt_ids = self._marked_inputs["input_ids"][0].tolist()
        starts = [
            start
            for start in range(len(prompt_ids))
            if prompt_ids[start : start + len(marker_ids)] == marker_ids
        ]
        if not (marker_ids and starts):
            raise UserError(
                "its processor does not keep the end of the prompt as it is",
                location=processor.checkpoint.name,
                hint="Set another `prompt`, or choose another checkpoint.",
            )
        self.insertion_index = starts[-1]
        self._marker_stop = starts[-1] + len(marker_ids)

    def encode_text(self, image: Image.Image, inserted_text: str) -> ModelInputs:
        """Return the processor's output for `image` and the instruction, followed by any `inserted_text`."""
        suffix = f" {inserted_text}{self.insertion_end}" if inserted_text else ""
        inputs = self.processor.encode_prompt(image, self.instruction + suffix)
        if self.start_token_id is not None:
            inputs["input_ids"][0, 0] = self.start_token_id
        return inputs

    def insert_tokens(self, token_ids: Tensor) -> ModelInputs:
        """Return what `encode_text` does for the checkpoint's `token_ids`, without the pixels."""
        if not len(token_ids):
            return move_inputs(self._plain_inputs, token_ids.device)
        inputs = move_inputs(self._marked_inputs, token_ids.device)
        return splice_tokens(inputs, self.insertion_index, self._marker_stop, token_ids)
