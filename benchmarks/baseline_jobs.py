"""The baseline of each benchmark: a third-party package, or a straightforward PyTorch loop.

This module must not import guidecap, whose torch settings would then also apply to the baselines.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.jobs import Job, Measurements, run_requested_job, time_call
from benchmarks.synthetic_data import (
    BATCH_SIZE,
    BEAM_WIDTH,
    FEATURE_WIDTH,
    RETRIEVED_COUNT,
    SEARCH_STEP_COUNT,
    BenchmarkData,
    compute_column_correlations,
)


class OnnxWorkload(NamedTuple):
    image_side: int
    image_count: int
    batch_sizes: list[int]


DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_GPU = DEVICE.type == "cuda"
ONNX_WORKLOADS = {
    "vgg": OnnxWorkload(224, 32, [4, 16, 32]),
    "siglip": OnnxWorkload(224, 16, [1, 8]),
    "smolvlm": OnnxWorkload(512, 2, [1, 2]),
}


def time_features(data: BenchmarkData, precision: str) -> Measurements:
    """Time image files to HDF5. On a GPU, the loader's worker processes have already started."""
    import timm

    model = timm.create_model("vgg16", num_classes=0).eval().to(DEVICE, getattr(torch, precision))
    transform = timm.data.create_transform(224, crop_pct=1.0, crop_mode="squash")
    image_paths = data.select_image_paths(data.size.image_file_count if IS_GPU else 64)
    memory_format = torch.channels_last if IS_GPU else torch.contiguous_format
    model.to(memory_format=memory_format)

    def load_batch(paths: list[Path]) -> Tensor:
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    def embed_batch(pixels: Tensor) -> Tensor:
        pixels = pixels.to(DEVICE, non_blocking=True)
        return model(pixels.to(getattr(torch, precision), memory_format=memory_format)).float()

    loader = create_loader(image_paths, 32, load_batch)

    @torch.no_grad()
    def extract_features() -> None:
        with h5py.File(data.directory / "baseline.h5", "w") as output_file:
            output_file["features"] = torch.cat(list(map(embed_batch, loader))).cpu().numpy()

    if IS_GPU:
        extract_features()  # warm-up
    else:
        with torch.no_grad():
            embed_batch(load_batch(image_paths[:1]))  # warm-up
    return time_call(extract_features, len(image_paths))


def create_loader(items: Any, batch_size: int, load_batch: Callable[[Any], Any]) -> DataLoader:
    """Return a loader that, with a GPU, has a worker process per core and pins its batches."""
    return DataLoader(
        items,
        batch_size,
        collate_fn=load_batch,
        num_workers=min(os.process_cpu_count() or 1, 16) if IS_GPU else 0,
        multiprocessing_context="fork" if IS_GPU else None,  # `load_batch` cannot be pickled
        persistent_workers=IS_GPU,
        pin_memory=IS_GPU,
    )


def time_onnx_features(data: BenchmarkData, network_name: str) -> Measurements:
    """Time the network on pixels that are already in memory, at the fastest of several batch sizes."""
    import onnxruntime

    image_side, default_count, batch_sizes = ONNX_WORKLOADS[network_name]
    image_count = max(2, len(data.select_image_paths(default_count)))  # export fixes a dimension of size 1
    model_path = data.directory / f"{network_name}.onnx"
    pixels = torch.randn(image_count, 3, image_side, image_side)
    if not model_path.exists():
        network = _create_network(network_name, image_side).eval()
        torch.onnx.export(
            network, (pixels[:2],), model_path, input_names=["x"], dynamic_shapes=({0: "batch"},)
        )
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model_path, options)

    def time_batches(batch_size: int) -> Measurements:
        return time_call(
            lambda: [session.run(None, {"x": batch.numpy()}) for batch in pixels.split(batch_size)],
            image_count,
        )

    session.run(None, {"x": pixels[:1].numpy()})  # warm-up
    return min(map(time_batches, batch_sizes), key=lambda measurements: measurements["seconds"])


def _create_network(network_name: str, image_side: int) -> nn.Module:
    """Create a random network. SmolVLM's is a larger SigLIP, without the connector (1% of the work)."""
    import timm

    if network_name == "vgg":
        return timm.create_model("vgg16", num_classes=0)
    pooling = "map" if network_name == "siglip" else "avg"
    return timm.create_model(
        "vit_base_patch16_siglip_224", img_size=image_side, global_pool=pooling, num_classes=0
    )


class BaselineLstm(nn.Module):
    def __init__(self, vocabulary_size: int, hidden_size: int) -> None:
        super().__init__()
        self.image_projection = nn.Linear(FEATURE_WIDTH, hidden_size)
        self.embedding = nn.Embedding(vocabulary_size, hidden_size)
        self.gates = nn.Linear(2 * hidden_size, 4 * hidden_size)
        self.output = nn.Linear(hidden_size, vocabulary_size)
        self.dropout = nn.Dropout(0.5)

    def compute_next_state(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates = self.gates(torch.cat([self.dropout(inputs), hidden], 1))
        input_gate, forget_gate, output_gate, cell_input = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_input.tanh()
        return output_gate.sigmoid() * cell, cell

    def compute_initial_state(self, features: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.image_projection(features)
        return self.compute_next_state(inputs, torch.zeros_like(inputs), torch.zeros_like(inputs))

    def forward(self, features: Tensor, token_ids: Tensor) -> Tensor:
        hidden, cell = self.compute_initial_state(features)
        hidden_states = []
        for inputs in self.embedding(token_ids):
            hidden, cell = self.compute_next_state(inputs, hidden, cell)
            hidden_states.append(hidden)
        return self.output(self.dropout(torch.stack(hidden_states)))


def time_training(data: BenchmarkData, precision: str) -> Measurements:
    """Time training with each batch padded to its longest caption."""
    model = BaselineLstm(data.size.vocabulary_size, data.size.hidden_size).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    features = torch.from_numpy(data.load_array("features"))
    captions = torch.from_numpy(data.load_array("token_ids")).split(data.load_array("lengths").tolist())
    image_indices = torch.from_numpy(data.load_array("image_indices"))
    batch_starts = itertools.count(0, BATCH_SIZE)

    def train_steps(step_count: int) -> None:
        for start in itertools.islice(batch_starts, step_count):
            batch = slice(start, start + BATCH_SIZE)
            targets = nn.utils.rnn.pad_sequence(list(captions[batch]), padding_value=-100).to(DEVICE)
            input_ids = torch.cat([torch.zeros_like(targets[:1]), targets[:-1].clamp_min(0)])
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bfloat16"):
                logits = model(features[image_indices[batch]].to(DEVICE), input_ids)
                loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            optimizer.zero_grad()
            (loss / BATCH_SIZE).backward()
            nn.utils.clip_grad_value_(model.parameters(), 5)
            optimizer.step()
        loss.item()  # synchronizes with a GPU

    train_steps(10)  # warm-up
    return time_call(lambda: train_steps(25), 25 * BATCH_SIZE)


@torch.no_grad()
def time_search(data: BenchmarkData) -> Measurements:
    vocabulary_size = data.size.vocabulary_size
    model = BaselineLstm(vocabulary_size, data.size.hidden_size).eval().to(DEVICE)
    features = torch.from_numpy(data.load_array("features")[:100]).to(DEVICE)

    def search_caption(image_features: Tensor) -> Tensor:
        hidden, cell = model.compute_initial_state(image_features[None])
        sequences = image_features.new_zeros(1, 1, dtype=torch.long)
        scores = image_features.new_zeros(1)
        for _ in range(SEARCH_STEP_COUNT):
            hidden, cell = model.compute_next_state(model.embedding(sequences[:, -1]), hidden, cell)
            extension_scores = scores[:, None] + model.output(hidden).log_softmax(1)
            scores, flat_indices = extension_scores.flatten().topk(BEAM_WIDTH)
            parent_indices = flat_indices // vocabulary_size
            token_ids = flat_indices % vocabulary_size
            hidden = hidden[parent_indices]
            cell = cell[parent_indices]
            sequences = torch.cat([sequences[parent_indices], token_ids[:, None]], 1)
        return sequences[0].cpu()

    search_caption(features[0])  # warm-up
    return time_call(lambda: list(map(search_caption, features)), len(features))


def time_cca(data: BenchmarkData) -> Measurements:
    """Time cca-zoo in float32, with the shrinkage that equals guidecap's ridge of one mean variance."""
    from cca_zoo.linear import RidgeCCA

    features = data.load_array("features")
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    views = [features[data.load_array("image_indices")], data.load_tfidf().toarray()]
    ridges = [float(view.var(0).mean()) for view in views]
    shrinkages = [ridge / (1 + ridge) for ridge in ridges]
    model = RidgeCCA(n_components=data.size.cca_dimension, shrinkage=shrinkages)
    measurements = time_call(lambda: model.fit(views))
    differences = compute_column_correlations(*model.transform(views)) - data.load_array("correlations")
    return measurements | {"largest difference in correlation": float(np.abs(differences).max())}


def time_retrieval(data: BenchmarkData) -> Measurements:
    from sklearn.neighbors import NearestNeighbors

    # The embeddings have unit length, so scikit-learn's fast Euclidean search gives the cosine's ranking.
    keys = data.load_array("caption_embeddings")
    queries = keys[: data.size.image_count]
    index = NearestNeighbors(n_neighbors=RETRIEVED_COUNT, algorithm="brute").fit(keys)
    return time_call(lambda: index.kneighbors(queries), len(queries))


JOBS: list[Job] = [time_features, time_onnx_features, time_training, time_search, time_cca, time_retrieval]

if __name__ == "__main__":
    run_requested_job(JOBS)
