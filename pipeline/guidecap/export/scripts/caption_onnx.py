"""Caption images with ONNX Runtime: `python caption.py photo.jpg`, or `Captioner().caption("photo.jpg")`."""

import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported

import numpy as np
import onnxruntime
from caption_support import (
    END,
    Context,
    GreedySearch,
    decode_tokens,
    format_context,
    load_image,
    read_config,
    run_command_line,
)

DIRECTORY = Path(__file__).resolve().parent


class Captioner:
    def __init__(self, directory: Path = DIRECTORY) -> None:
        self.config = read_config(directory)
        self.search = GreedySearch(self.config["search"])
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = os.process_cpu_count()  # the default ignores the CPU affinity
        self.encoder = onnxruntime.InferenceSession(directory / "encoder.onnx", options)
        self.decoder = onnxruntime.InferenceSession(directory / "decoder.onnx", options)
        if self.config["context_columns"]:
            from tokenizers import Tokenizer

            self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
            self.tokenizer.encode_special_tokens = True  # their text in a context is plain text

    def caption(self, path: str | Path, context: Context | None = None) -> str:
        inputs = {name: np.asarray(load_image(path, **spec)) for name, spec in self.config["images"].items()}
        context_text = format_context(self.config, context)
        if self.config["context_columns"]:
            context_ids = self.tokenizer.encode(
                context_text and f" {context_text}", add_special_tokens=False
            ).ids
            inputs["context_ids"] = np.array(context_ids, np.int64)
        state = self.encoder.run(None, inputs)
        history: list[int] = []
        token_id = END  # as an input, it starts the caption
        while True:
            inputs = {f"state_{index}": array for index, array in enumerate(state)}
            logits, *state = self.decoder.run(None, {"token_id": np.array([token_id], np.int64), **inputs})
            token_id = self.search.select_token(logits, history)
            if token_id == END:
                return decode_tokens(self.config, history)
            history.append(token_id)


if __name__ == "__main__":
    run_command_line(Captioner)
