"""SmolVLM as its tutorials fine-tune it, with transformers and peft.

It uses the processor without image splitting, one caption per sample, the vision encoder at every step, and
`generate`. This module imports only constants from guidecap.
"""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.baseline_jobs import DEVICE, IS_GPU, create_loader
from benchmarks.jobs import Job, Measurements, run_requested_job, time_call
from benchmarks.synthetic_data import (
    BEAM_WIDTH,
    SMOLVLM_CAPTIONS,
    SMOLVLM_IMAGE_COUNT,
    SMOLVLM_TOKEN_COUNT,
    BenchmarkData,
    list_search_batch_sizes,
)
from guidecap.pretrained.hub import PINNED_COMMITS, SMOLVLM

CHAT_MESSAGES = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Write a short caption."}]}
]


def load_model(precision: str) -> tuple[Any, Any, str]:
    """Return the processor, the model with a LoRA adapter, and the prompt."""
    revision = PINNED_COMMITS[SMOLVLM]
    processor = AutoProcessor.from_pretrained(SMOLVLM, revision=revision, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, revision=revision, dtype=getattr(torch, precision)
    )
    lora_config = LoraConfig(r=8, lora_alpha=16, target_modules=r".*text_model.*_proj")
    prompt = processor.apply_chat_template(CHAT_MESSAGES, add_generation_prompt=True)
    return processor, get_peft_model(model, lora_config).to(DEVICE), prompt


def time_training(data: BenchmarkData, precision: str) -> Measurements:
    """Time one epoch, and count half of its images. A step has one image on a CPU, and four on a GPU."""
    processor, model, prompt = load_model(precision)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 4e-4)
    image_paths = data.select_image_paths(128 if IS_GPU else 1)
    samples = [(path, caption) for path in image_paths for caption in SMOLVLM_CAPTIONS]

    def load_batch(batch_samples: list[tuple[Path, str]]) -> dict[str, torch.Tensor]:
        texts = [f"{prompt} {caption}<end_of_utterance>" for _, caption in batch_samples]
        images = [[Image.open(path)] for path, _ in batch_samples]
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
        is_ignored = (inputs.attention_mask == 0) | (inputs.input_ids == processor.image_token_id)
        return dict(inputs, labels=inputs.input_ids.masked_fill(is_ignored, -100))

    def train_batches(batches: Any) -> None:
        for batch in batches:
            loss = model(
                **{name: tensor.to(DEVICE, non_blocking=True) for name, tensor in batch.items()}
            ).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # synchronizes with a GPU

    loader = create_loader(
        samples, len(SMOLVLM_CAPTIONS) * (SMOLVLM_IMAGE_COUNT if IS_GPU else 1), load_batch
    )
    # The warm-up also starts the loader's workers, whose first batches are then not timed.
    batches = iter(loader)
    train_batches([next(batches) if IS_GPU else load_batch(samples[:1])])
    timed_image_count = len(image_paths) - (SMOLVLM_IMAGE_COUNT if IS_GPU else 0)
    return time_call(lambda: train_batches(batches), timed_image_count / 2)


@torch.inference_mode()
def time_search(data: BenchmarkData, batching: str, precision: str) -> Measurements:
    """Time search from the image tokens, with the adapter merged and every beam full at every step."""
    processor, peft_model, prompt = load_model(precision)
    model = peft_model.merge_and_unload().eval()
    images = [[Image.open(data.image_paths[0])]]
    inputs = processor(text=prompt, images=images, return_tensors="pt").to(DEVICE)
    image_tokens = model.get_image_features(inputs.pixel_values).pooler_output
    embeddings = model.get_input_embeddings()(inputs.input_ids)
    embeddings[inputs.input_ids == processor.image_token_id] = torch.cat(list(image_tokens)).flatten(0, -2)
    batch_sizes = list_search_batch_sizes(data, batching, IS_GPU)

    def generate_captions(batch_size: int) -> None:
        model.generate(
            inputs_embeds=embeddings.repeat(batch_size, 1, 1),
            num_beams=BEAM_WIDTH,
            min_new_tokens=SMOLVLM_TOKEN_COUNT,
            max_new_tokens=SMOLVLM_TOKEN_COUNT + 1,
        ).cpu()

    if IS_GPU:
        generate_captions(batch_sizes[0])  # warm-up
    return time_call(lambda: list(map(generate_captions, batch_sizes)), sum(batch_sizes))


JOBS: list[Job] = [time_training, time_search]

if __name__ == "__main__":
    run_requested_job(JOBS)
