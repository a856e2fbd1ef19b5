"""Run an export in a process that cannot import guidecap: `run_export.py DIRECTORY JOB_FILE`.

The job is a list of [path, context]. Each line of stdout is a caption in JSON: first one per image from the
export's caption.py, then, except for ONNX, one per image from transformers' pipeline as the card calls it.
"""

import json
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any


def generate_captions(directory: Path, job: list[Any]) -> Iterator[str]:
    support = import_module("caption_support")
    captioner = import_module("caption").Captioner()
    for path, context in job:
        yield captioner.caption(path, context)
    config = captioner.config
    if "instruction" not in config:
        return
    from transformers import pipeline

    if "base" in config:  # given an adapter's directory, it would load the base model's processor
        options = {"model": captioner.model, "processor": captioner.processor}
    else:
        options = {"model": directory, "trust_remote_code": config["trust_remote_code"]}
    del captioner
    generate_text: Any = pipeline("image-text-to-text", device="cpu", **options)
    for path, context in job:
        prompt = support.extend_instruction(config, [support.format_context(config, context)])
        size = None if config["processor_resizes"] else config["image"]["size"]
        image = support.load_image(path, size, "bicubic")
        if config["has_chat_template"]:
            content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
            inputs = {"text": [{"role": "user", "content": content}]}
        else:
            inputs = {"images": image, "text": prompt.join(config["prompt_affixes"])}
        (result,) = generate_text(**inputs, return_full_text=False)
        yield " ".join(result["generated_text"].split())


def main(directory: str, job_file: str) -> None:
    modules: dict[str, Any] = sys.modules
    modules["guidecap"] = None  # any import of it raises ModuleNotFoundError
    sys.path.insert(0, directory)
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # so that nothing else reaches stdout
        for caption in generate_captions(Path(directory), json.loads(Path(job_file).read_bytes())):
            print(json.dumps(caption), file=output, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
