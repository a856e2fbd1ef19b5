"""Eight captioned images with numeric stems, and functions that write them in published layouts."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from guidecap.datasets.loading import read_dataset
from tests.datasets.file_encoders import encode_png


class Sample(NamedTuple):
    stem: str
    name: str
    split: str
    caption: str
    second_caption: str
    png: bytes

    @property
    def captions(self):
        return [self.caption, self.second_caption]


def create_sample(index):
    stem = f"{index + 40:04}"
    split = ["train", "val", "train", "test"][index % 4]
    caption = f"A gull, number {index}, on a post."
    second_caption = f"Bird {index} rests in the sun."
    return Sample(stem, f"{stem}.png", split, caption, second_caption, encode_png(index))


SAMPLES = list(map(create_sample, range(8)))
SAMPLES_BY_SPLIT = {
    split: [sample for sample in SAMPLES if sample.split == split] for split in ("train", "val", "test")
}


def format_lines(template, samples=SAMPLES):
    return "".join(template.format(**sample._asdict()) + "\n" for sample in samples)


def map_samples(transform, samples=SAMPLES):
    return [transform(sample) for sample in samples]


def map_splits(key_template, transform):
    """Apply `transform` to the samples of each split. A key is `key_template` with the split's name."""
    return {key_template.format(split): transform(samples) for split, samples in SAMPLES_BY_SPLIT.items()}


def write_layout(dataset_builder, files, with_images=True):
    if with_images:
        dataset_builder.write_files({f"images/{sample.name}": sample.png for sample in SAMPLES})
    dataset_builder.write_files(files)


def assert_samples_are_read(dataset_builder, caption_count=1, has_splits=False, **overrides):
    Path("extracted").mkdir(exist_ok=True)
    dataset = read_dataset(dataset_builder.create_params(**overrides), Path("extracted"))
    actual = [
        (Path(example.path).read_bytes(), example.captions, example.split) for example in dataset.examples
    ]
    expected = [
        (sample.png, sample.captions[:caption_count], sample.split if has_splits else "train")
        for sample in SAMPLES
    ]
    assert sorted(actual) == sorted(expected)
    return dataset


def create_chat(sample):
    question = [{"type": "image", "image": sample.name}, {"type": "text", "text": "What is here?"}]
    turns = [
        ("system", "Be brief."),
        ("user", question),
        ("Assistant", [{"type": "text", "text": sample.caption}]),
    ]
    return {
        "messages": [{"role": role, "content": content} for role, content in [*turns, ("assistant", "More.")]]
    }


def create_sidecars(suffix, create_content):
    return {f"images/{sample.stem}{suffix}": create_content(sample) for sample in SAMPLES}


def create_download_record(sample):
    """Return the metadata that img2dataset stores for an image."""
    return {
        "url": f"https://example.org/{sample.split}.jpg",
        "caption": sample.caption,
        "key": sample.stem,
        "status": "success",
    }


def create_turns(sample, role_key, text_key):
    return [{role_key: "user", text_key: "What is here?"}, {role_key: "assistant", text_key: sample.caption}]


FAILED_DOWNLOAD = create_download_record(SAMPLES[0]) | {"key": "0099", "status": "failed_to_download"}
TABLE = "image,caption\n" + format_lines('{name},"{caption}"')
DATA_FRAME = pd.DataFrame(map_samples(lambda sample: {"image": sample.name, "caption": sample.caption}))
