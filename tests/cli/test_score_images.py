"""`guidecap score --images`, with a SigLIP whose embeddings are RGB colors."""

import csv
import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from guidecap.base import paths
from guidecap.cli.formats import OutputFormat, ResultWriter
from guidecap.datasets.references import read_references
from guidecap.evaluation.image_text import score_image_text
from guidecap.generation.siglip_reranker import COSINE_SCALE, SiglipReranker
from guidecap.images.hdf5 import FeatureOrigin, write_features
from guidecap.pretrained import siglip
from guidecap.pretrained.hub import PINNED_COMMITS, SIGLIP, SIGLIP2, SIGLIP_MODELS, Checkpoint
from guidecap.pretrained.siglip_text import SiglipTokenizer

VOCABULARY = ["<pad>", "</s>", "<unk>", "red", "lime", "blue", "a", "square", ".", "-", "="]
COLOR_TOKEN_IDS = torch.tensor([3, 4, 5])


class ColorVisionEncoder(nn.Module):
    def forward(self, pixels):
        colors = (pixels.float().mean((2, 3)) + 1) / 2
        return colors, colors[:, None]


class ColorTextEncoder(nn.Module):
    width = 3

    def forward(self, input_ids):
        assert input_ids.shape[1] == 64
        return (input_ids[..., None] == COLOR_TOKEN_IDS).sum(1).float()


@pytest.fixture
def color_siglip(tmp_path, monkeypatch):
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for module in "pretrained.hub", "images.encoders":
        monkeypatch.setattr(f"guidecap.{module}.download_file", lambda _, name, commit: tmp_path / name)
    monkeypatch.setattr(siglip, "VisionEncoder", lambda *_: ColorVisionEncoder())
    monkeypatch.setattr(siglip, "TextEncoder", lambda *_: ColorTextEncoder())
    monkeypatch.setattr("guidecap.evaluation.image_text.compute_embedding_fingerprint", lambda: "test")


@pytest.fixture
def run_score(run_guidecap, color_siglip, tmp_path, monkeypatch):
    """A function that scores captions, keyed by id, against the images in photos/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GUIDECAP_STORE", str(tmp_path / "store"))
    Path("photos/nested").mkdir(parents=True)
    for name, color in ("1.png", "red"), ("nested/b.png", "blue"), ("COCO_val2014_000000000042.jpg", "lime"):
        Image.new("RGB", (32, 32), color).save(f"photos/{name}", "PNG")

    def run_command(captions_by_id, *arguments, results_file=Path("results.json")):
        records = [{"image_id": image_id, "caption": text} for image_id, text in captions_by_id.items()]
        results_file.write_text(json.dumps(records))
        return run_guidecap("score", results_file, *arguments, "--images", "photos")

    return run_command


def read_rows(path="scores.csv"):
    with Path(path).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def test_score_is_the_mean_cosine_and_per_image_rows_are_worst_first(run_score):
    captions = {"1.png": "A RED square.", "nested/b.png": "= red blue", 42: "a blue square"}
    exit_code, stdout, _ = run_score(captions, "--json", "--per-image", "scores.csv")
    assert exit_code == 0
    assert json.loads(stdout) == {"image_text": pytest.approx(100 * (1 + math.sqrt(0.5)) / 3, abs=0.001)}
    cells = [(row["image_id"], row["caption"], float(row["image_text"])) for row in read_rows()]
    assert cells == [
        ("42", "a blue square", 0),
        ("nested/b.png", "'= red blue", 70.711),
        ("1.png", "A RED square.", 100),
    ]


def test_second_run_reads_the_store_and_replaces_its_file(run_score):
    run_score({"1.png": "red", "b.png": "red"}, "--per-image", "scores.csv")
    exit_code, stdout, stderr = run_score({"1": "red", "b": ""}, "--per-image", "scores.csv")
    assert exit_code == 0
    assert "0 images to embed, 2 in the store" in stderr
    assert "Image-text  50.00  0.00 to 100.00" in stdout
    assert f"model:{SIGLIP}@" in stdout
    assert "inflated" not in stderr


def test_coco_references_name_the_image_and_add_metrics(run_score):
    document = {
        "images": [{"id": 1, "file_name": "b.png"}],  # not 1.png
        "annotations": [{"image_id": 1, "caption": text} for text in ("a blue square", "red", "red")],
    }
    Path("references.json").write_text(json.dumps(document))
    _, stdout, _ = run_score({1: "blue"}, "references.json", "--json")
    scores = json.loads(stdout)
    assert scores["image_text"] == 100
    # After centering, the caption's cosines to the references are 1, -1 and -1.
    expected_score = 0.6 * 100 + 0.2 * -100 / 3 + 0.2 * scores["meteor"]
    assert scores["meteor"] > 0
    assert scores["image_text_with_references"] == pytest.approx(expected_score, abs=0.002)


def test_every_sentence_of_a_long_caption_counts_by_its_length(run_score):
    _, stdout, stderr = run_score({"1.png": "blue " * 59 + ". " + "red " * 19 + "."}, "--json")
    assert json.loads(stdout)["image_text"] == 25
    assert "1 of 1 distinct texts exceed" in stderr


@pytest.mark.usefixtures("color_siglip")
@pytest.mark.parametrize(
    ("text", "expected_lengths"),
    [
        ("red " * 63, [63]),
        ("red " * 130, [63, 63, 4]),
        ("red-red " * 20 + "a red-red", [61, 3]),
        ("a-" * 40, [63, 17]),
    ],
)
def test_text_without_sentences_is_split_between_words_if_possible(text, expected_lengths):
    chunks = SiglipTokenizer(Checkpoint.resolve_reference(SIGLIP)).encode_chunks(text)
    assert list(map(len, chunks)) == expected_lengths


@pytest.mark.usefixtures("color_siglip")
def test_reranker_reads_the_first_63_tokens():
    reranker = SiglipReranker(Checkpoint.resolve_reference(SIGLIP), torch.device("cpu"))
    captions = ["a " * 62 + "red blue", "blue"]
    assert reranker.compute_similarities(np.float32([[2, 0, 0]]), [captions]) == [[COSINE_SCALE, 0]]


def test_caption_output_of_the_same_reranker_gets_a_note(run_score, run_guidecap, capsys):
    candidates = [SimpleNamespace(caption="red")]
    result = SimpleNamespace(candidates=candidates, out_of_distribution=False, rerank_model=SIGLIP2)
    with ResultWriter(OutputFormat.coco, include_scores=False, explanation_field=None) as writer:
        writer.write_result(result, "1.png")
    output = capsys.readouterr().out
    Path("results.json").write_text(output)
    command = ["score", "results.json", "--images", "photos"]
    assert "inflated" not in run_guidecap(*command)[2]
    assert "inflated" in run_guidecap(*command, "--image-text-model", SIGLIP2)[2]

    Path("edited.json").write_text(output.replace('"red"', '"a red square"'))
    assert read_references(Path("edited.json")) == {"1.png": ["a red square"]}


def test_decode_output_of_the_same_reranker_gets_a_note(run_score):
    paths.GENERATED_CAPTIONS.mkdir(parents=True)
    paths.RERANK.parent.mkdir()
    write_features(paths.RERANK, [1], np.ones((1, 3)), FeatureOrigin(SIGLIP, "main", "float32", False))
    _, _, stderr = run_score({"1.png": "red"}, results_file=paths.GENERATED_CAPTIONS / "test.json")
    assert "inflated" in stderr


@pytest.mark.parametrize(
    ("captions", "options", "expected_message"),
    [
        (
            {"1.png": "red", "c.png": "red"},
            [],
            'results.json, record 2: image "c.png" was not found in photos/',
        ),
        ({"bad.png": "red"}, [], "photos/bad.png: the file is not a JPEG"),
        ({None: "red"}, [], "entry 1: expected an image_id"),
        ({"1.png": "一个 红色 方块 \ud800"}, [], f"set --image-text-model to {SIGLIP2}"),
        ({"1.png": "red"}, ["--image-text-model", "clip"], '--image-text-model "clip" is unknown'),
        ({"1.png": "red"}, ["--per-image", "results.json"], "so it is not overwritten"),
    ],
)
def test_invalid_input_is_rejected_before_embedding(run_score, captions, options, expected_message):
    Path("photos/bad.png").write_text("not an image")
    exit_code, stdout, stderr = run_score(captions, *options)
    assert (exit_code, stdout) == (1, "")
    assert expected_message in stderr
    assert not Path("store").exists()


def test_references_or_images_are_required(run_guidecap):
    assert "Pass REFERENCES, --images, or both" in run_guidecap("score", "results.json")[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", SIGLIP_MODELS)
@torch.no_grad()
def test_real_model_matches_transformers(name, tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerFast, SiglipImageProcessorPil, SiglipModel

    monkeypatch.setenv("GUIDECAP_STORE", str(tmp_path))
    monkeypatch.setattr("guidecap.images.extraction.find_dtype", lambda *_: torch.float32)
    image = Image.radial_gradient("L").convert("RGB").resize((224, 224))
    image.save(tmp_path / "image.png")
    captions = ["a dark spot, on a gray background.", "two dogs"]
    result = score_image_text(2 * [str(tmp_path / "image.png")], captions, model_reference=name)

    revision = PINNED_COMMITS[name]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, revision=revision)  # needs no sentencepiece
    input_ids = tokenizer(captions, padding="max_length", max_length=64, return_tensors="pt").input_ids
    pixels = SiglipImageProcessorPil.from_pretrained(name, revision=revision)(image, return_tensors="pt")
    output = SiglipModel.from_pretrained(name, revision=revision)(input_ids, pixels.pixel_values)
    expected_scores = 100 * output.text_embeds @ output.image_embeds[0]
    assert result.scores_by_metric["image_text"] == pytest.approx(expected_scores.tolist(), abs=0.01)
