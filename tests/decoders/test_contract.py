"""The contract of the decoder interface, for built-in decoders, ensembles and custom decoders."""

import numpy as np
import pytest
import torch

from guidecap.base.errors import UserError
from guidecap.decoders.architecture import BUILT_IN_MODELS, Architecture
from guidecap.decoders.inputs import pack_batch
from guidecap.decoders.trained import CUSTOM_DECODER_FILE, TrainedModel
from guidecap.text.corpus import END, EncodedCaptions
from tests.decoders import factories
from tests.defaults import RECURRENT_DECODERS, load_config

BUILT_IN_DECODERS = [*RECURRENT_DECODERS, "transformer", "smolvlm"]
ALL_DECODERS = [*BUILT_IN_DECODERS, "attention", "stepwise"]
FROM_SCRATCH_REQUIREMENTS = {
    "checkpoint": None,
    "tokenizer": {"family": "fitted"},
    "image_encoder": {"family": "backbone"},
    "grid_encoder": None,
    "grid_side": 0,
    "reranker": None,
    "accepts_context": False,
    "min_epochs": 1,
    "reinforce_epochs": 0,
}
REQUIREMENT_OVERRIDES = {
    "transformer": {"grid_side": 5, "reinforce_epochs": 2},
    "smolvlm": {
        "checkpoint": "owner/name",
        "tokenizer": {"family": "smolvlm", "reference": "owner/name"},
        "image_encoder": {"family": "backbone", "reference": "google/siglip2-base-patch16-224"},
        "grid_encoder": {"family": "smolvlm", "reference": "owner/name", "options": {"image_size": 256}},
        "grid_side": 1024,
        "accepts_context": True,
        "min_epochs": 0,
    },
}


def compute_final_log_probabilities(decoder, image_table, image_indices, sequences):
    """Return the log-probabilities after the last token of each of `sequences`, which have one length."""
    captions = EncodedCaptions.pack_sequences(sequences, image_indices)
    images, batch = pack_batch(image_table, captions, np.arange(len(captions)))
    log_probabilities = decoder(images, batch)[-len(captions) :].log_softmax(1)
    return log_probabilities[np.argsort(batch.caption_indices)]


def compute_sample_log_probabilities(model):
    image_table = factories.create_image_table(model.architecture, 2)
    return compute_final_log_probabilities(model.decoder, image_table, [0, 1], [[1, 2], [3, 4]])


def test_contract_covers_every_built_in_model():
    blocks = load_config().decoders
    tested_names = [*BUILT_IN_DECODERS, "huggingface"]  # in test_huggingface.py, on saved checkpoints
    assert {blocks[name]["model"] for name in tested_names} == set(BUILT_IN_MODELS)


@pytest.mark.parametrize("name", BUILT_IN_DECODERS)
def test_built_in_decoder_declares_its_requirements(name):
    config = load_config({"decoders.transformer.grid": 5, "decoders.smolvlm.checkpoint": "owner/name"})
    config.decoders["smolvlm"]["image_size"] = 256
    architecture = Architecture.resolve_block(config.decoders[name], factories.CUSTOM_DECODER_DIRECTORY)
    actual = architecture.requirements.model_dump()
    for field in "tokenizer", "image_encoder", "grid_encoder":
        actual[field] = actual[field] and {key: value for key, value in actual[field].items() if value}
    assert actual == FROM_SCRATCH_REQUIREMENTS | REQUIREMENT_OVERRIDES.get(name, {})


@pytest.mark.parametrize("member_count", [1, 2])
@pytest.mark.parametrize("name", ALL_DECODERS)
@torch.no_grad()
def test_step_with_random_parents_matches_forward(name, member_count):
    architecture = factories.create_architecture(name)
    decoder = factories.create_model(architecture, 7, member_count=member_count).decoder
    image_table = factories.create_image_table(architecture, 4)
    rng = np.random.default_rng(0)
    cache = decoder.start(image_table.select_images(torch.arange(4)))
    image_indices = list(range(4))
    sequences = [[]] * 4
    for step_index, row_count in enumerate([6, 3, 8, 1, 5]):
        parents = rng.integers(len(image_indices), size=row_count)
        image_indices = [image_indices[parent] for parent in parents]
        sequences = [sequences[parent] for parent in parents]
        tokens = np.full(row_count, END)
        if step_index > 0:
            tokens = rng.integers(1, 7, size=row_count)
            sequences = [[*sequence, token] for sequence, token in zip(sequences, tokens, strict=True)]
        logits, cache = decoder.step(torch.from_numpy(tokens), torch.from_numpy(parents), cache)
        expected = compute_final_log_probabilities(decoder, image_table, image_indices, sequences)
        torch.testing.assert_close(logits.log_softmax(1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ALL_DECODERS)
@torch.no_grad()
def test_save_and_load_preserve_logits_and_rng_state(name, tmp_path):
    architecture = factories.create_architecture(name)
    model = factories.create_model(architecture, vocabulary_size=7, member_count=2)
    model.save(tmp_path)
    rng_state = torch.get_rng_state()
    loaded_model = TrainedModel.load(tmp_path, factories.CPU)
    assert torch.equal(
        compute_sample_log_probabilities(loaded_model), compute_sample_log_probabilities(model)
    )
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert loaded_model.vocabulary == model.vocabulary
    assert loaded_model.architecture.params.model_dump() == architecture.params.model_dump()


@pytest.mark.parametrize("name", ALL_DECODERS)
@torch.no_grad()
def test_fold_weights_preserves_logits_and_saved_weights(name, tmp_path):
    model = factories.create_model(factories.create_architecture(name), vocabulary_size=7, member_count=2)
    model.save(tmp_path / "before")
    expected = compute_sample_log_probabilities(model)
    model.fold_weights().save(tmp_path / "after")
    torch.testing.assert_close(compute_sample_log_probabilities(model), expected, atol=1e-4, rtol=1e-4)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


@pytest.mark.parametrize("location", [None, "experiment-1"])
def test_load_errors_name_location(location, tmp_path):
    factories.create_model(factories.create_architecture("stepwise"), vocabulary_size=7).save(tmp_path)
    with pytest.raises(UserError, match="--trust-code") as untrusted:
        TrainedModel.load(tmp_path, factories.CPU, trust_code=False, location=location)

    source_path = tmp_path / CUSTOM_DECODER_FILE
    source_path.write_text(source_path.read_text().replace("self.cell", "self.gru"))
    with pytest.raises(UserError, match=r"Missing weights: 0\.gru") as mismatched:
        TrainedModel.load(tmp_path, factories.CPU, location=location)

    source_path.unlink()
    with pytest.raises(UserError, match=r"decoder\.py is missing\. Port its model by hand") as missing:
        TrainedModel.load(tmp_path, factories.CPU, location=location)
    locations = {error_info.value.location for error_info in (untrusted, mismatched, missing)}
    assert locations == {location or str(tmp_path)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import torch\nimport nonexistent", r"custom\.py, line 2: ModuleNotFoundError"),
        ("class Model: pass", r"custom\.py: the file does not define a class Model\(Decoder\)"),
        ("def f(:", r"custom\.py: SyntaxError.*line 1"),
    ],
)
def test_invalid_decoder_file_is_named_in_error(source, message, tmp_path):
    (tmp_path / "custom.py").write_text(source)
    with pytest.raises(UserError, match=message):
        Architecture.resolve_block({"model": "custom"}, tmp_path)
