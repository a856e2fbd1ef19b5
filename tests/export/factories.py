"""Small captioners with random weights, and a way to load an export's script in this process."""

import csv
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from guidecap import Captioner
from guidecap.captioner.bundle import write_bundle
from guidecap.captioner.manifest import Manifest
from guidecap.decoders.inputs import Sizes
from guidecap.decoders.prompts import TermPrompt
from guidecap.decoders.trained import TrainedModel
from guidecap.export.formats import WRITERS
from guidecap.export.source import ExportSource, StoredCaptioner
from guidecap.images.encoders import resolve_encoder
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.images.inference import create_inference_backbone
from guidecap.images.inputs import open_image
from guidecap.pretrained.hub import TINY_RANDOM
from guidecap.semantic.guides import GUIDE_CLASSES, KeywordGuide, load_guide
from guidecap.semantic.keyword_probe import KeywordProbe
from guidecap.text.tokenizers import TOKENIZER_FAMILIES
from guidecap.training.optimizers import get_trainable_parameters
from tests.defaults import REPOSITORY_ROOT, load_config
from tests.project import draw_shape

STORED_CAPTIONERS = REPOSITORY_ROOT / "tests/captioner"
IMAGE_COUNT = 8


def write_dataset(directory):
    """Write captioned images that no stored captioner was trained on. Return their paths and captions."""
    directory.mkdir()
    captions_by_path = {}
    for index in range(IMAGE_COUNT):
        path = directory / f"{index}.png"
        captions_by_path[path] = draw_shape(path, index)
        with Image.open(path) as image:
            image.rotate(30, expand=True, fillcolor="gray").resize((90, 70)).save(path)
    with (directory / "captions.csv").open("w", newline="") as stream:
        rows = [(path.name, text) for path, texts in captions_by_path.items() for text in texts]
        csv.writer(stream).writerows([("image", "caption"), *rows])
    return captions_by_path


def write_captioner(
    directory, architecture, captions_by_path, member_count=1, flip=False, context_columns=()
):
    """Write a captioner whose random weights are large enough that its captions depend on every input."""
    config = load_config()
    requirements = architecture.requirements

    def embed_images(spec, grid_side, flip=False):
        encoder = resolve_encoder(spec, spec.reference or TINY_RANDOM)
        origin = FeatureOrigin(encoder.name, encoder.revision, "float32", pyramid=False, flip=flip)
        backbone = create_inference_backbone(origin, encoder, grid_side=grid_side)
        return origin, [embedding for _, embedding in backbone.embed_images(captions_by_path, open_image)]

    origin, embeddings = embed_images(requirements.image_encoder, requirements.grid_side, flip)
    features = np.stack([embedding.features for embedding in embeddings])
    grid_origin = None
    if requirements.grid_encoder:
        grid_origin, embeddings = embed_images(requirements.grid_encoder, requirements.grid_side)
    references = list(captions_by_path.values())
    guide = _create_guide(architecture.params.guide, features, references)
    guide_vectors, _ = guide.compute_vectors(features)

    texts = [text for captions in references for text in captions]
    spec = requirements.tokenizer
    if checkpoint := architecture.checkpoint:
        spec = spec.model_copy(update={"pinned_reference": f"{checkpoint.name}@{checkpoint.revision}"})
    tokenizer = TOKENIZER_FAMILIES[spec.family](spec, config.text, texts)
    vocabulary, _ = tokenizer.fit_vocabulary(tokenizer.tokenize_captions(texts), range(len(texts)))
    vocabulary = replace(vocabulary, max_length=10, context_columns=list(context_columns))
    grid_shape = () if embeddings[0].grid is None else embeddings[0].grid.shape
    sizes = Sizes(len(vocabulary.tokens), features.shape[1], guide_vectors.width, *grid_shape)

    torch.manual_seed(0)
    members = [architecture.build_decoder(sizes).eval() for _ in range(member_count)]
    for member in members:
        for parameter in get_trainable_parameters(member):
            torch.nn.init.normal_(parameter, std=0.1 if checkpoint else 0.6)
        if isinstance(getattr(member, "guide_prompt", None), TermPrompt):
            terms = guide_vectors.terms or guide.lexicon.list_terms()
            member.guide_prompt.set_terms(member.encode_texts(terms))
        if hasattr(member, "feature_mean"):
            member.feature_mean.copy_(torch.from_numpy(features.mean(0)))
    directory.mkdir()
    model = TrainedModel("toy", architecture, sizes, vocabulary, members)
    decode_params = config.decode.model_copy(update={"beam": 2, "rerank": 0, "rerank_model": None})
    write_bundle(directory, model, guide, origin, decode_params, False, grid_origin=grid_origin)
    return directory


def _create_guide(kind, features, references):
    if kind == "keywords":
        probe, _ = KeywordProbe.fit_images(features, references, np.arange(len(features)), "english")
        return KeywordGuide(probe)
    if kind in ("none", "image"):
        return GUIDE_CLASSES[kind]()
    assert isinstance(load_guide(STORED_CAPTIONERS / "format-5"), GUIDE_CLASSES[kind])
    return GUIDE_CLASSES[kind].load(STORED_CAPTIONERS / "format-5")  # fitted to the tiny backbone


def load_source(captioner_directory):
    return ExportSource.load(StoredCaptioner(captioner_directory, Manifest.load(captioner_directory)))


def load_script(directory):
    """Return the globals of the caption.py in `directory`."""
    with mock.patch.object(sys, "path", [str(directory), *sys.path]):
        return runpy.run_path(str(directory / "caption.py"))


def export_and_load(format_name, captioner_directory, output_directory):
    """Write the format, and return the `Captioner` of its script."""
    output_directory.mkdir()
    WRITERS[format_name](output_directory, load_source(captioner_directory))
    return load_script(output_directory)["Captioner"]()


def assert_same_captions(script_captioner, captioner_directory, image_paths, context=None):
    captioner = Captioner.load(captioner_directory, trust_code=True)
    expected_captions = captioner.caption(list(image_paths), beam=1, context=context)
    assert len(set(expected_captions)) > 1, "constant captions would hide an error in the image's path"
    assert [script_captioner.caption(path, context) for path in image_paths] == expected_captions


def assert_no_local_paths(directory, *local_directories):
    for file in filter(Path.is_file, directory.rglob("*")):
        content = file.read_bytes()
        for local_directory in REPOSITORY_ROOT, sys.base_prefix, "site-packages", *local_directories:
            assert str(local_directory).encode() not in content, file.name
