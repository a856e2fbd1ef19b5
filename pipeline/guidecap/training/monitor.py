"""Writes loss curves and sample captions during training. They are not stage outputs, and affect none."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

import h5py
import numpy as np
import torch

from guidecap.base import paths
from guidecap.base.atomic import replace_atomically
from guidecap.base.errors import escape_control_characters
from guidecap.compute.device import autocast, fork_rng_state
from guidecap.decoders.inputs import Corpus
from guidecap.decoders.interface import Decoder
from guidecap.text.corpus import END, Vocabulary
from guidecap.training.epochs import History

SAMPLE_IMAGE_COUNT = 4
# The interval between two captioning passes, in multiples of the last one's duration: at most 2% overhead.
CAPTION_INTERVAL_FACTOR = 50

type LossCurve = Sequence[tuple[float, float]]  # (fractional epoch, loss) points


class TrainingMonitor:
    def __init__(self, corpus: Corpus, vocabulary: Vocabulary) -> None:
        # An experiment runs in a temporary copy that DVC deletes, so it writes to the workspace too.
        is_experiment_copy = not paths.get_workspace_directory().samefile(".")
        run_name = os.environ.get("DVC_EXP_NAME", "copy") if is_experiment_copy else "workspace"
        self.output_directory = paths.MONITOR / run_name  # relative to the workspace
        self.image_table = corpus.images
        self.vocabulary = vocabulary
        self.next_caption_time = 0.0

        val = corpus.val
        image_indices, first_caption_indices = np.unique(val.image_indices, return_index=True)
        sample_indices = np.unique(np.linspace(0, len(image_indices) - 1, SAMPLE_IMAGE_COUNT).astype(int))
        self.image_indices = image_indices[sample_indices]
        self.references = [
            vocabulary.decode_tokens(val.token_ids[val.starts[index] :][: val.lengths[index] - 1])
            for index in first_caption_indices[sample_indices]
        ]
        with h5py.File(paths.FEATURES) as features_file:
            self.image_ids = [
                image_id.decode() if isinstance(image_id, bytes) else image_id
                for image_id in features_file["ids"][self.image_indices]
            ]
        # Clear the files of the previous run.
        self._write_curves([], [])
        self._write_lines("captions.txt", [])

    def write_progress(self, decoder: Decoder, history: History, current_epoch_losses: LossCurve) -> None:
        """Write the loss curves, and the sample captions if their interval has elapsed."""
        self._write_curves(history, current_epoch_losses)
        start_time = time.monotonic()
        if start_time >= self.next_caption_time:
            epochs = [metrics["epoch"] for metrics in history] + [epoch for epoch, _ in current_epoch_losses]
            self.write_captions(decoder, max(epochs, default=0))
            self.next_caption_time = start_time + CAPTION_INTERVAL_FACTOR * (time.monotonic() - start_time)

    def write_captions(self, decoder: Decoder, epoch: float) -> None:
        lines = [f"Greedy captions of val images, at epoch {round(epoch, 2):g}"]
        captions = self._generate_captions(decoder)
        for image_id, caption, reference in zip(self.image_ids, captions, self.references, strict=True):
            lines += ["", str(image_id), f"  caption:   {caption}", f"  reference: {reference}"]
        self._write_lines("captions.txt", lines)

    def _write_curves(self, history: History, current_epoch_losses: LossCurve) -> None:
        for metric_name, extra_points in ("train_loss", current_epoch_losses), ("val_loss", []):
            epoch_points = [(metrics["epoch"], metrics[metric_name]) for metrics in history]
            rows = [f"{epoch:g},{loss:.4f}" for epoch, loss in [*epoch_points, *extra_points]]
            self._write_lines(f"plots/{metric_name}.csv", [f"epoch,{metric_name}", *rows])

    @torch.no_grad()
    def _generate_captions(self, decoder: Decoder) -> list[str]:
        """Decode greedily. Importing beam search would add its code to the fingerprint of `train`."""
        device = self.image_table.device
        parents = torch.arange(len(self.image_indices), device=device)
        tokens = torch.full_like(parents, END)
        step_tokens = []
        with fork_rng_state(), autocast(device, torch.float32):
            images = self.image_table.select_images(torch.tensor(self.image_indices, device=device))
            cache = decoder.eval().start(images)
            for _ in range(self.vocabulary.max_length):
                logits, cache = decoder.step(tokens, parents, cache)
                tokens = logits.argmax(1)
                step_tokens.append(tokens)
                if (torch.stack(step_tokens) == END).any(0).all():
                    break
        sequences = ([*token_ids, END] for token_ids in torch.stack(step_tokens, 1).tolist())
        return [self.vocabulary.decode_tokens(token_ids[: token_ids.index(END)]) for token_ids in sequences]

    def _write_lines(self, relative_path: str, lines: Sequence[str]) -> None:
        """Write atomically, because the file may be read at any time. An `OSError` does not stop training."""
        path = paths.get_workspace_directory() / self.output_directory / relative_path
        text = "".join(f"{escape_control_characters(line)}\n" for line in lines)
        with suppress(OSError), replace_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
