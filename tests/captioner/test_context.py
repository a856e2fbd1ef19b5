"""Context in the prompt of a captioner, from Python and from `guidecap caption`."""

import json
import sys
from pathlib import Path

import pytest
import torch

from guidecap import Captioner, UserError
from guidecap.captioner.context import encode_context
from guidecap.decoders.context import pad_contexts
from guidecap.pretrained.tokenizer import END_OF_TURN, ChatTokenizer
from guidecap.text.corpus import END
from tests.captioner.factories import STORED_CAPTIONER, write_context_captioner
from tests.decoders import factories
from tests.project import draw_shape

PUMA = {"brand": "Puma", "color": "red"}


@pytest.fixture(scope="module")
def captioner_directory(tmp_path_factory):
    return write_context_captioner(tmp_path_factory.mktemp("context") / "captioner")


@pytest.fixture(scope="module")
def captioner(captioner_directory):
    return Captioner.load(captioner_directory)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for index in range(3):
        draw_shape(f"photos/{index}.png", index)
    return [f"photos/{index}.png" for index in range(3)]


def compute_log_probabilities(captioner, files, context):
    results = captioner.stream(files, context=context, max_length=3)
    return [result.candidates[0].log_probability for result in results]


def test_prompt_equals_the_embeddings_of_one_plain_text():
    architecture = factories.create_architecture("smolvlm", guide="keywords", prompt="Caption it.")
    decoder = factories.create_model(architecture, 257).decoder
    tokenizer = ChatTokenizer(architecture.checkpoint)
    contexts = torch.from_numpy(pad_contexts([*decoder.encode_texts(["brand: Été."]), []]))
    inputs = factories.create_image_table(architecture, 2).select_images(torch.arange(2))
    inputs = inputs._replace(guides=torch.tensor([[0.0, 1, 2, 0, 0, 0]] * 2), context=contexts)
    texts = ["Caption it. brand: Été. Likely words: Puma red", "Caption it. Likely words: Puma red"]
    for prompt, text in zip(decoder.embed_prompts(inputs, inputs.grid), texts, strict=True):
        checkpoint_ids = tokenizer.tokenizer.encode(text, add_special_tokens=False).ids
        token_ids = list(map(tokenizer.checkpoint_token_ids.index, checkpoint_ids))
        end = len(prompt) - len(decoder.prompt_after_guide)
        assert torch.equal(prompt[end - len(token_ids) : end], decoder.embedding_weight[token_ids])


@pytest.mark.parametrize(
    ("context", "expected_text"),
    [
        ({"color": "red", "brand": " Puma\n"}, "brand: Puma. color: red."),
        ({"brand": 501, "color": float("nan")}, "brand: 501."),
        ({"brand": None, "color": ""}, ""),
        ({"brand": END_OF_TURN}, f"brand: {END_OF_TURN}."),
    ],
)
def test_context_is_plain_text_in_the_order_of_training(captioner, context, expected_text):
    token_ids = encode_context(captioner.model, context)
    assert END not in token_ids
    assert captioner.model.vocabulary.decode_tokens(token_ids) == expected_text


def test_each_image_gets_its_own_context_whatever_its_batch(captioner, files):
    contexts = [PUMA, {}, {"brand": "A much longer name than the first"}]
    images = [files[0]] * 3
    expected = [compute_log_probabilities(captioner, files[0], context)[0] for context in contexts]
    assert len({round(value, 4) for value in expected}) == 3
    assert compute_log_probabilities(captioner, images, iter(contexts)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("context", "expected_message"),
    [
        (None, "trained with context.*brand or color"),
        ({"size": "XL"}, 'unknown column "size". Use brand or color'),
        ({"brand": "x" * 300}, "limit is 300"),
        ({"brand": "\udcff"}, "not valid Unicode"),
        ("brand: Puma", "has type str"),
        ([PUMA] * 2, "2 entries for 3 images"),
        (iter([PUMA] * 2), "fewer entries"),
        (iter([PUMA] * 4), "more entries"),
    ],
)
def test_invalid_context_is_rejected(captioner, files, context, expected_message):
    with pytest.raises(UserError, match=expected_message):
        captioner.caption(files, context=context)


def test_invalid_context_or_image_fails_only_its_own_result(captioner, files):
    results = list(captioner.stream([b"", *files[:2]], context=[{}, {"size": 1}, PUMA], max_length=3))
    assert ["not a JPEG" in results[0].error, "unknown column" in results[1].error] == [True, True]
    (expected,) = compute_log_probabilities(captioner, files[1], PUMA)
    assert results[2].candidates[0].log_probability == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def run_caption(run_guidecap, captioner_directory, files):
    options = "--model", captioner_directory, "--format", "jsonl", "--n-best", 1, "--max-length", 3
    return lambda *arguments: run_guidecap("caption", "photos", *options, *arguments)


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize(
    ("table", "options", "expected_contexts"),
    [
        (None, "--context brand=Puma --context color=red", [PUMA] * 3),
        (None, "--context brand=", [{}] * 3),
        (  # as a dataset, this has two candidates for the caption column, and an invalid split
            "image,brand,title,description,split\n0.png,Puma,A shoe for you,#N/A,new\n",
            "--context color=",
            [{"brand": "Puma"}, {}, {}],
        ),
        (
            "image,Brand,color\n2.png,Nike,\nother.png,Fila,blue\n1.png,,\n0.png,Puma,red\n",
            "",
            [PUMA, {}, {"brand": "Nike"}],
        ),
        (
            "image,brand\nphotos/0.png,Puma\n",
            "--context color=red",
            [PUMA, {"color": "red"}, {"color": "red"}],
        ),
    ],
)
def test_command_reads_context(
    run_caption, captioner, files, monkeypatch, table, options, expected_contexts, is_terminal
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    if table:
        Path("table.csv").write_text(table)
        options += " --context-table table.csv"
    exit_code, stdout, stderr = run_caption(*options.split())
    assert exit_code == 0, stderr
    actual = [json.loads(line)["candidates"][0]["log_probability"] for line in stdout.splitlines()]
    assert actual == pytest.approx(compute_log_probabilities(captioner, files, expected_contexts), abs=1e-5)


@pytest.mark.parametrize(
    ("table", "options", "expected_message"),
    [
        (None, "", "--context is not set"),
        (None, "--context size=XL", '--context has the unknown column "size"'),
        (None, "--context brand=a --context brand=b", "twice"),
        (None, "--context-table absent.csv", "absent.csv: the file cannot be read"),
        ("image,brand,color\n0.png,Puma,red\n", "", "2 of 3 images have no row, such as photos/1.png"),
        ("image,brand\n0.png,Puma\n", "", "no column color"),
        ("brand,color\nPuma,red\n", "", "needs the columns image, brand, color"),
        ("image,brand,color\n0.png,Puma,red\n0.png,Nike,red\n", "", "two values of brand"),
    ],
)
def test_command_rejects_invalid_context_before_any_caption(run_caption, table, options, expected_message):
    if table:
        Path("table.csv").write_text(table)
        options += " --context-table table.csv"
    exit_code, stdout, stderr = run_caption(*options.split())
    assert (exit_code, stdout) == (1, "")
    assert expected_message in stderr


@pytest.mark.parametrize("option", ["--context=brand=Puma", "--context-table=table.csv"])
def test_captioner_without_context_rejects_it(run_guidecap, files, option):
    exit_code, _, stderr = run_guidecap("caption", "photos", "--model", STORED_CAPTIONER, option)
    assert exit_code == 1
    assert "trained without context" in stderr
