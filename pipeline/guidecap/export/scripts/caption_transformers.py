"""Caption images with transformers: `python caption.py photo.jpg`, or `Captioner().caption("photo.jpg")`."""

import os
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import torch
import transformers
from caption_support import (
    Context,
    GreedySearch,
    decode_tokens,
    extend_instruction,
    format_context,
    load_image,
    read_config,
    run_command_line,
)
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional as F

DIRECTORY = Path(__file__).resolve().parent


def download_checkpoint(name: str, revision: str, files: list[str]) -> Path:
    """Return the directory of `files`. Once they are cached, this needs no network, unlike a model name."""
    paths = [hf_hub_download(name, file, revision=revision) for file in files]
    return Path(paths[0]).parent


class KeywordProbe:
    """A linear probe on SigLIP's pooled feature, which gives the probability of each term."""

    def __init__(self, directory: Path, config: dict[str, Any]) -> None:
        self.config = config
        self.weights = load_file(directory / "guide.safetensors")
        location = download_checkpoint(**config["backbone"])
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it would list the text encoder's weights as unused
        self.encoder = transformers.SiglipVisionModel.from_pretrained(location, dtype=torch.float32)
        transformers.logging.set_verbosity(verbosity)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        pixels = torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1
        views = torch.cat([pixels, pixels.flip(3)]) if self.config["flip"] else pixels
        features = self.encoder(views).pooler_output.mean(0, keepdim=True)
        inputs = F.normalize(F.normalize(features) - self.weights["feature_mean"])
        probabilities = F.linear(inputs, self.weights["weight"], self.weights["bias"]).sigmoid()[0]
        return (probabilities * (probabilities >= self.config["min_probability"])).numpy()


class OnnxGuide:
    """Any other guide, with its backbone, as one graph that gives the weight of each term."""

    def __init__(self, directory: Path, config: dict[str, Any]) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(directory / "guide.onnx", options)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self.session.run(None, {"image": image})[0]


class Captioner:
    def __init__(self, directory: Path = DIRECTORY) -> None:
        self.config = read_config(directory)
        self.search = GreedySearch(self.config["search"])
        options = {"trust_remote_code": self.config["trust_remote_code"]}
        self.processor = transformers.AutoProcessor.from_pretrained(directory, **options)
        base = self.config.get("base")  # only an adapter has one
        location = directory
        if base:
            location = download_checkpoint(**base) if base["revision"] else directory / base["name"]
        model_class = transformers.AutoModelForImageTextToText
        self.model: Any = model_class.from_pretrained(location, dtype=torch.float32, **options)
        self.model.generation_config = transformers.GenerationConfig.from_pretrained(directory)
        if base:
            from peft import PeftModel

            self.model = PeftModel.from_pretrained(self.model, directory)
        if guide_config := self.config["guide"]:
            self.guide = (KeywordProbe if "backbone" in guide_config else OnnxGuide)(directory, guide_config)

    @torch.inference_mode()
    def build_prompt(self, path: str | Path, context: Context | None = None) -> str:
        """Return the text that follows the image: the instruction, the context, and the guide's terms."""
        context_text = format_context(self.config, context)
        for token in self.processor.tokenizer.added_tokens_decoder.values():
            if token.special:  # the processor would treat its text as a control token
                context_text = context_text.replace(token.content, " ")
        parts = [context_text]
        if guide_config := self.config["guide"]:
            values = self.guide(np.asarray(load_image(path, **guide_config["image"])))
            columns = np.argsort(-values, stable=True)[: guide_config["max_term_count"]]
            parts.append(guide_config["label"])
            parts += (guide_config["terms"][column] for column in columns if values[column] > 0)
        return extend_instruction(self.config, parts)

    def caption(self, path: str | Path, context: Context | None = None) -> str:
        text = self.build_prompt(path, context).join(self.config["prompt_affixes"])
        start_token = self.processor.tokenizer.bos_token
        inputs = self.processor(
            images=[load_image(path, **self.config["image"])],
            text=[text],
            add_special_tokens=not (start_token and text.startswith(start_token)),
            return_tensors="pt",
        )
        token_ids = self.config["token_ids"]  # the checkpoint's id of each token of the caption vocabulary
        history: list[int] = []

        def force_selected_token(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            history.append(self.search.select_token(scores[0].cpu().numpy()[token_ids], history))
            forced_scores = torch.full_like(scores, -torch.inf)
            forced_scores[0, token_ids[history[-1]]] = 0
            return forced_scores

        self.model.generate(
            **inputs.to(self.model.device),
            logits_processor=[force_selected_token],
            no_repeat_ngram_size=0,
            max_new_tokens=self.search.max_length,
        )
        return decode_tokens(self.config, history)


if __name__ == "__main__":
    run_command_line(Captioner)
