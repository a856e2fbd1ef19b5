"""The Python API: its inputs, its errors, and its isolation from the calling program."""

import math
import os
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from guidecap import Captioner, UserError
from guidecap.images.inputs import open_image
from guidecap.semantic.space import CcaSpace
from guidecap.text.bow import BagOfWords
from tests.project import Project

CALLER_SCRIPT = """
import os, sys, warnings, logging
from concurrent.futures import ThreadPoolExecutor
import torch, numpy, scipy.sparse, PIL.Image, h5py, pydantic  # their import side effects are not under test
import pipeline

def get_global_state():
    thread_counts = ThreadPoolExecutor(1).submit(torch.get_num_threads).result(), torch.get_num_threads()
    rng_states = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    return dict(os.environ), list(warnings.filters), thread_counts, list(sys.path), sys.stdout, rng_states

initial_state = get_global_state()
from guidecap import Captioner
captioner = Captioner.load(sys.argv[1])
with ThreadPoolExecutor(4) as executor:
    assert len(set(map(tuple, executor.map(captioner.caption, [sys.argv[2:] * 20] * 8)))) == 1
changes = [(old, new) for old, new in zip(initial_state, get_global_state()) if old != new]
assert not changes, changes
import pipeline
assert pipeline.IS_CALLER_MODULE
"""


@pytest.fixture
def captioner_directory(trained_project, tmp_path):
    return shutil.copytree(trained_project / "data/captioner", tmp_path / "captioner")


@pytest.fixture
def captioner(captioner_directory):
    return Captioner.load(captioner_directory)


def test_paths_and_pil_images_give_the_same_caption(trained_project, captioner):
    image_path = trained_project / "photos/3.png"
    with Image.open(image_path) as image:
        results = list(captioner.stream([image_path, str(image_path), image, image.convert("RGBA")], best=2))
    assert len({result.candidates[0].caption for result in results}) == 1
    assert results[0].candidates[0].score >= results[0].candidates[1].score
    assert captioner.caption(image_path) == [results[0].candidates[0].caption]


def test_keywords_override_decode_params(trained_project, captioner):
    image_path = trained_project / "photos/3.png"
    assert len(captioner.caption(image_path, max_length=1)[0].split()) == 1
    with pytest.raises(UserError, match="did you mean beam"):
        captioner.caption(image_path, beams=2)


def test_invalid_image_error_has_location_cause_and_hint(trained_project, captioner):
    with pytest.raises(UserError, match=r"missing\.png: the file cannot be read"):
        captioner.caption("missing.png")
    with pytest.raises(UserError) as error_info:
        captioner.caption([trained_project / "photos/3.png", 7])
    assert error_info.value.location == "image 2"
    assert error_info.value.cause == "type int is not supported as an image"
    assert error_info.value.hint.startswith("Pass a path")


def test_reranking_weights_scores_by_image_caption_cosine(trained_project, captioner):
    image_path = trained_project / "photos/3.png"
    candidates = next(captioner.stream(image_path, best=3, rerank=0)).candidates
    reranked_candidates = next(captioner.stream(image_path, best=3, rerank=5)).candidates
    space = CcaSpace.load(trained_project / "data/out/cca")
    bag_of_words = BagOfWords.load(trained_project / "data/out/bow")
    ((_, embedding),) = captioner.backbone.embed_images([image_path], open_image)
    tfidf = bag_of_words.transform_texts([candidate.caption for candidate in candidates])
    cosines = space.embed_texts(tfidf) @ space.embed_images(embedding.features[None])[0]
    expected_scores = {
        candidate.caption: candidate.score / math.exp(5 * cosine)
        for candidate, cosine in zip(candidates, cosines, strict=True)
    }
    actual_scores = {candidate.caption: candidate.score for candidate in reranked_candidates}
    assert actual_scores == pytest.approx(expected_scores, rel=1e-4)
    expected_order = sorted(expected_scores, key=expected_scores.get, reverse=True)
    assert [candidate.caption for candidate in reranked_candidates] == expected_order


def test_sample_score_is_mean_log_probability(trained_project, captioner):
    samples = next(captioner.stream(trained_project / "photos/0.png", 3, top_p=0.9)).candidates
    assert [sample.score for sample in samples] == [sample.mean_log_probability for sample in samples]


def test_keywords_accept_numpy_scalars(trained_project, captioner):
    image_path = trained_project / "photos/0.png"
    expected = captioner.caption(image_path, top_p=1.0, seed=3)
    assert captioner.caption(image_path, top_p=np.float32(1), seed=np.int64(3)) == expected


def test_api_preserves_global_state_and_a_module_named_pipeline(trained_project, tmp_path):
    (tmp_path / "pipeline.py").write_text("IS_CALLER_MODULE = True")
    arguments = [trained_project / "data/captioner", trained_project / "photos/1.png"]
    environment = {name: value for name, value in os.environ.items() if not re.search("GOMP|CAPACITY", name)}
    environment["OMP_NUM_THREADS"] = "2"
    Project(tmp_path).run_command(sys.executable, "-c", CALLER_SCRIPT, *arguments, env=environment)


def test_caller_autocast_does_not_change_results(trained_project, captioner_directory):
    def generate_candidates():
        image_paths = trained_project.directory.glob("photos/1*.png")
        return [result.candidates for result in Captioner.load(captioner_directory).stream(image_paths, 3)]

    expected = generate_candidates()
    with torch.autocast("cpu", torch.bfloat16):
        assert generate_candidates() == expected
