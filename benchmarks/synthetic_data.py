"""Seeded synthetic data with a real dataset's sizes and statistics, which every implementation reads."""

import io
import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import sparse


@dataclass(frozen=True)
class DataSize:
    image_count: int  # training images, with five captions each
    vocabulary_size: int
    bow_size: int
    cca_dimension: int
    hidden_size: int
    image_file_count: int = 512
    timed_image_count: int | None = None  # replaces the default of each benchmark that processes images


DATA_SIZES = {
    "flickr8k": DataSize(6000, 2536, 3000, 200, 256),
    "gpu": DataSize(6000, 2536, 3000, 200, 256, image_file_count=8192),
    "large": DataSize(12_000, 10_000, 5000, 500, 512),
}
FEATURE_WIDTH = 4096
GRID_SHAPE = (49, 768)
TOPIC_COUNT = 300
BATCH_SIZE = 100
BEAM_WIDTH = 10
SEARCH_STEP_COUNT = 20
RETRIEVED_COUNT = 15
# For the pretrained decoder: a few images, each with five captions of about Flickr8k's 13 tokens.
SMOLVLM_IMAGE_COUNT = 4
SMOLVLM_TOKEN_COUNT = 13
SMOLVLM_CAPTIONS = [
    "A brown dog is running through the tall grass with a stick .",
    "Two children in red coats play on a swing at the park .",
    "A man in a blue helmet rides his bike down a hill .",
    "The girl jumps into a lake while her friends watch from shore .",
    "Several people stand outside a small shop on a busy city street .",
]


class BenchmarkData:
    """The files that `generate_data` wrote to `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.image_paths = sorted((directory / "images").iterdir())
        self.size = DataSize(**json.loads((directory / "size.json").read_bytes()))

    def select_image_paths(self, default_count: int) -> list[Path]:
        return self.image_paths[: self.size.timed_image_count or default_count]

    def load_array(self, name: str) -> np.ndarray:
        return np.load(self.directory / f"{name}.npy")

    def load_tfidf(self) -> sparse.csr_array:
        return sparse.load_npz(self.directory / "tfidf.npz")


def list_search_batch_sizes(data: BenchmarkData, batching: str, is_gpu: bool) -> list[int]:
    """Return the batches that both sides of a `smolvlm` search time. `batching` is "single" or "batched"."""
    batch_size = 1 if batching == "single" else 128 if is_gpu else SMOLVLM_IMAGE_COUNT
    image_count = data.size.timed_image_count or (4 * batch_size if is_gpu else SMOLVLM_IMAGE_COUNT)
    return [min(batch_size, image_count - start) for start in range(0, image_count, batch_size)]


def generate_token_sequences(
    topics: np.ndarray, vocabulary_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated token ids and the lengths of one caption per item of `topics`.

    Tokens follow Zipf's law. Lengths have Flickr8k's mean and standard deviation, 11.5 and 3.7.
    """
    lengths = rng.gamma(9.7, 1.19, len(topics)).round().clip(3, 38).astype(np.int64)
    zipf_token_ids = (vocabulary_size ** rng.random(lengths.sum())).astype(np.int64)
    is_topic_token = rng.random(len(zipf_token_ids)) < 0.15
    return np.where(is_topic_token, 20 + topics.repeat(lengths), zipf_token_ids), lengths


def generate_data(output_directory: Path, size: DataSize, source_image_directory: Path | None) -> None:
    """Write the inputs of all benchmarks. An image's features and its captions share a topic."""
    rng = np.random.default_rng(0)
    topics = rng.integers(TOPIC_COUNT, size=size.image_count)
    image_indices = np.arange(size.image_count).repeat(5)
    caption_count = len(image_indices)
    topic_centers = rng.standard_normal((TOPIC_COUNT, FEATURE_WIDTH), np.float32)
    topic_centers /= np.sqrt(np.arange(1, TOPIC_COUNT + 1, dtype=np.float32))[:, None]
    noise = rng.standard_normal((size.image_count, FEATURE_WIDTH), np.float32)
    features = np.maximum(topic_centers[topics] + noise, 0)

    token_ids, lengths = generate_token_sequences(topics[image_indices], size.vocabulary_size, rng)
    coordinates = (np.arange(caption_count).repeat(lengths), token_ids % size.bow_size)
    term_counts = sparse.csr_array(
        (np.ones(len(token_ids), np.float32), coordinates), (caption_count, size.bow_size)
    )
    row_norms = np.sqrt(term_counts.power(2).sum(1))
    sparse.save_npz(output_directory / "tfidf.npz", sparse.csr_array(term_counts / row_norms[:, None]))
    token_ids[lengths.cumsum() - 1] = 0  # the end token

    caption_embeddings = rng.standard_normal((caption_count, size.cca_dimension), np.float32)
    caption_embeddings /= np.linalg.norm(caption_embeddings, axis=1, keepdims=True)
    arrays: dict[str, np.ndarray] = {
        "features": features,
        "image_indices": image_indices,
        "lengths": lengths,
        "token_ids": token_ids,
        "caption_embeddings": caption_embeddings,
    }
    for name, array in arrays.items():
        np.save(output_directory / name, array)
    (output_directory / "size.json").write_text(json.dumps(asdict(size)))
    file_count = max(size.image_file_count, size.timed_image_count or 0)
    _write_images(output_directory / "images", source_image_directory, file_count, rng)
    _write_scoring_inputs(output_directory, rng)
    _write_random_vgg(output_directory / "vgg.safetensors")


def _write_random_vgg(output_path: Path) -> None:
    """Write random weights, which run as fast as trained ones and need no download."""
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("vgg16", num_classes=0).state_dict(), output_path)


def _write_images(
    output_directory: Path, source_directory: Path | None, file_count: int, rng: np.random.Generator
) -> None:
    """Write JPEG files with distinct bytes, because identical files would be embedded only once."""
    contents = [path.read_bytes() for path in source_directory.glob("*.jpg")] if source_directory else []
    if not contents:
        noise_image = Image.fromarray(rng.integers(256, size=(150, 200, 3), dtype=np.uint8))
        buffer = io.BytesIO()
        noise_image.resize((500, 375), Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=90)
        contents = [buffer.getvalue()]
    output_directory.mkdir()
    for index in range(file_count):
        (output_directory / f"{index}.jpg").write_bytes(contents[index % len(contents)] + str(index).encode())


def _write_scoring_inputs(output_directory: Path, rng: np.random.Generator) -> None:
    """Write one result and five references for each of 1,000 images, in COCO's formats."""
    phrase_choices = [
        ["A", "One", "The", "A young", "An old", "A small", "A happy"],
        ["dog", "boy", "girl", "man", "woman", "puppy", "child", "rider", "player"],
        ["", "in a red shirt", "with a blue hat", "wearing a jacket", "holding a stick"],
        ["runs", "is running", "jumps", "is standing", "sits", "is playing", "walks"],
        ["on the beach", "in the snow", "near some water", "through the grass", "in front of a building"],
    ]
    records = [
        {"image_id": index // 6, "caption": " ".join(map(rng.choice, phrase_choices)) + "."}
        for index in range(6000)
    ]
    (output_directory / "results.json").write_text(json.dumps(records[::6]))
    references = {
        "images": [{"id": image_id, "file_name": f"{image_id}.jpg"} for image_id in range(1000)],
        "annotations": [record for index, record in enumerate(records) if index % 6],
    }
    (output_directory / "references.json").write_text(json.dumps(references))


def compute_column_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the correlation of each column of `first` with the same column of `second`."""
    first = first - first.mean(0)
    second = second - second.mean(0)
    return (first * second).sum(0) / np.linalg.norm(first, axis=0) / np.linalg.norm(second, axis=0)


if __name__ == "__main__":
    directory, size_name, image_directory, image_count = sys.argv[1:]
    data_size = replace(DATA_SIZES[size_name], timed_image_count=int(image_count) or None)
    generate_data(Path(directory), data_size, Path(image_directory) if image_directory else None)
