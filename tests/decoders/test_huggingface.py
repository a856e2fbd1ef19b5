"""`model: huggingface` against the stock models and processors of transformers, on tiny checkpoints."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from guidecap.base.errors import UserError
from guidecap.captioner.probe import create_probe_image
from guidecap.compute.device import autocast
from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Corpus, ImageTable, pack_batch
from guidecap.decoders.interface import Decoder, Setup
from guidecap.decoders.models import huggingface
from guidecap.decoders.trained import TrainedModel
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import resolve_encoder
from guidecap.images.inputs import open_image
from guidecap.pretrained import auto_model, continuations, vision_cache
from guidecap.pretrained.compact_linear import CompactLinear
from guidecap.pretrained.continuations import CachedContinuation, Continuation
from guidecap.pretrained.hub import Checkpoint
from guidecap.semantic.guide_vectors import GuideVectors
from guidecap.text.corpus import END, EncodedCaptions
from guidecap.text.tokenizers import HuggingFaceTokenizer
from guidecap.training.optimizers import get_trainable_parameters
from tests.decoders.factories import CPU, CUSTOM_DECODER_DIRECTORY
from tests.defaults import load_config
from tests.pretrained.tiny_checkpoints import FAMILIES, save_checkpoint

CAPTIONS = ["a red dog runs.", "one green rectangle, that is blue.", "grass", "a yellow ellipse"]
IMAGE_INDICES = [1, 0, 1, 1]
IMAGES = [create_probe_image(), create_probe_image().rotate(90)]
TERMS = ["red", "dog", "blue"]
GUIDES = np.array([[0.2, 0.9, 0], [0, 0, 0.5]], np.float32)
GUIDE_TEXTS = ["Likely words: dog red", "Likely words: blue"]
END_TOKENS = {"qwen2_5_vl": "<|im_end|>", "gemma3": "<end_of_turn>", "llava": "<eos>", "blip": "[SEP]"}


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    @cache
    def save_once(family, dtype=torch.float32):
        return save_checkpoint(family, tmp_path_factory.mktemp(family), dtype=dtype)

    return save_once


def create_model(directory, texts=CAPTIONS, **overrides):
    """Run what the stages do before training. Return the untrained model, and its corpus."""
    block = load_config().decoders["huggingface"] | {"checkpoint": str(directory)} | overrides
    architecture = Architecture.resolve_block(block, CUSTOM_DECODER_DIRECTORY)
    architecture = architecture.attach_checkpoint(Checkpoint.resolve_reference(str(directory)))
    requirements = architecture.requirements
    spec = requirements.tokenizer.model_copy(update={"pinned_reference": str(directory)})
    tokenizer = HuggingFaceTokenizer(spec, None, texts)
    vocabulary, captions = tokenizer.fit_vocabulary(tokenizer.tokenize_captions(texts), IMAGE_INDICES)
    encoder = resolve_encoder(requirements.grid_encoder or requirements.image_encoder, str(directory))
    backbone = Backbone(encoder, CPU, torch.float32, grid_side=requirements.grid_side)
    features, grids = zip(
        *(embedding for _, embedding in backbone.embed_images(IMAGES, open_image)), strict=True
    )
    guides = replace(GuideVectors.from_dense(GUIDES), terms=TERMS)
    corpus = Corpus(
        ImageTable(np.stack(features), guides, CPU, np.stack(grids)),
        captions,
        captions,
        len(vocabulary.tokens),
    )
    decoder = architecture.build_decoder(corpus.sizes).eval()
    with torch.no_grad():
        decoder.initialise(Setup(corpus, 0, None, False, 1))
    return TrainedModel("tiny", architecture, corpus.sizes, vocabulary, [decoder]), corpus


def randomize_adapters(decoder):
    torch.manual_seed(0)
    for parameter in get_trainable_parameters(decoder):
        torch.nn.init.normal_(parameter, std=0.1)
    return decoder


def pack_corpus(corpus):
    return pack_batch(corpus.images, corpus.train, np.arange(len(corpus.train)))


def compute_stock_logits(family, model, processor, image, instruction, caption):
    """Use transformers as each family's documentation does."""
    options = {"images": image, "return_tensors": "pt"}
    if family in ("blip", "git"):
        inputs = processor(text=f"{instruction}. {caption}", **options)
        if family == "blip":
            inputs["input_ids"][0, 0] = model.config.text_config.bos_token_id
        return model(**inputs).logits[0, :-1]
    if family == "paligemma":
        return model(**processor(text=f"<image>{instruction}.", suffix=caption, **options)).logits[0, :-1]
    if family == "florence2":
        labels = processor.tokenizer(f"{caption}</s>", return_tensors="pt").input_ids
        return model(**processor(text=f"{instruction}.", **options), labels=labels).logits[0]
    messages = [
        {
            "role": "user",
            "content": [{"type": "image", "image": image}, {"type": "text", "text": instruction}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": caption}]},
    ]
    inputs = processor.apply_chat_template(
        messages, continue_final_message=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return model(**inputs).logits[0]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_training_and_search_give_stock_logits_with_merged_adapters(family, get_directory):
    directory = get_directory(family)
    model, corpus = create_model(directory, prompt="Write a caption.")
    decoder = randomize_adapters(model.decoder)
    images, batch = pack_corpus(corpus)
    logits = decoder(images, batch)
    stock_model = AutoModelForImageTextToText.from_pretrained(directory)
    for name, (down_projection, up_projection) in decoder.get_adapter_weights().items():
        assert not any(
            part in name for part in ("vision", "visual.", "image_encoder", "projector", "lm_head")
        )
        stock_model.get_submodule(name).weight += 2 * up_projection @ down_projection
    processor = AutoProcessor.from_pretrained(directory)

    for row, caption_index in enumerate(batch.caption_indices):
        image_index = IMAGE_INDICES[caption_index]
        image = decoder.chat_processor.resize_image(IMAGES[image_index])
        instruction = f"Write a caption. {GUIDE_TEXTS[image_index]}"
        expected = compute_stock_logits(
            family, stock_model, processor, image, instruction, CAPTIONS[caption_index]
        )
        actual = logits[batch.sentence == row]
        expected = expected[-len(actual) :, decoder.checkpoint_token_ids]
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)  # the grid is rounded to float16

    swapped_logits = decoder(images._replace(grid=images.grid.flip(0)), batch)
    assert (swapped_logits - logits).abs().max() > 0.05
    decoder.fold_weights()
    assert not decoder.get_adapter_weights()
    torch.testing.assert_close(Decoder.forward(decoder, images, batch), logits, atol=1e-3, rtol=0)
    if family in END_TOKENS:
        assert (
            processor.tokenizer.convert_ids_to_tokens(int(decoder.checkpoint_token_ids[END]))
            == END_TOKENS[family]
        )
        assert decoder.continuation_classes == (CachedContinuation, CachedContinuation)
        assert decoder.vision_cache.skips_encoder


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "blip"])
@torch.no_grad()
def test_step_with_random_parents_matches_forward(family, get_directory):
    model, corpus = create_model(get_directory(family), guide="embedding")
    decoder = randomize_adapters(model.decoder)
    rng = np.random.default_rng(0)
    search_cache = decoder.start(corpus.images.select_images(torch.arange(2)))
    rows = [(0, []), (1, [])]  # each row's image and input tokens
    for step_index, row_count in enumerate([5, 6, 8, 2]):
        parents = rng.integers(len(rows), size=row_count)
        tokens = rng.integers(1, 50, size=row_count) if step_index else np.full(row_count, END)
        rows = [
            (rows[parent][0], [*rows[parent][1], token])
            for parent, token in zip(parents, tokens, strict=True)
        ]
        logits, search_cache = decoder.step(torch.from_numpy(tokens), torch.from_numpy(parents), search_cache)
        captions = EncodedCaptions.pack_sequences([row[1][1:] for row in rows], [row[0] for row in rows])
        expected = decoder(*pack_batch(corpus.images, captions, np.arange(row_count)))[-row_count:]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "blip"])
def test_gradients_do_not_depend_on_prompt_sharing_or_recomputation(family, get_directory, monkeypatch):
    model, corpus = create_model(get_directory(family), guide="embedding")
    decoder = randomize_adapters(model.decoder).train()

    def compute_gradients():
        return torch.autograd.grad(
            decoder(*pack_corpus(corpus)).sin().mean(), get_trainable_parameters(decoder)
        )

    gradients = compute_gradients()
    assert all(gradient.any() for gradient in gradients)
    monkeypatch.setattr(huggingface, "MAX_SAVED_ELEMENTS", 0)
    torch.testing.assert_close(compute_gradients(), gradients)
    decoder.continuation_classes = decoder.continuation_classes._replace(training=Continuation)
    torch.testing.assert_close(compute_gradients(), gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "llava"])
def test_any_caption_round_trips(family, get_directory):
    texts = ["L'été: 2000 chiens à Noël!", "赤い円があります。", "<image> <eos> <|im_end|> 🐕", "A t-shirt."]
    model, corpus = create_model(get_directory(family), texts, guide="none")
    sequences = np.split(corpus.train.token_ids, corpus.train.starts[1:])
    assert [model.vocabulary.decode_tokens(token_ids[:-1]) for token_ids in sequences] == texts
    assert model.vocabulary.encode_prefix("A", starts_caption=True) == [sequences[-1][0]]


def test_bfloat16_autocast_approximates_float32_gradients(get_directory, monkeypatch):
    monkeypatch.setattr(auto_model, "MAX_FLOAT32_MEMORY_SHARE", 0)
    model, corpus = create_model(get_directory("qwen3_vl", torch.bfloat16), guide="embedding")
    decoder = randomize_adapters(model.decoder)
    images, batch = pack_corpus(corpus)

    def compute_gradient(dtype):
        with autocast(CPU, dtype):
            loss = torch.nn.functional.cross_entropy(decoder(images, batch), batch.targets)
        return torch.cat(
            [part.flatten() for part in torch.autograd.grad(loss, get_trainable_parameters(decoder))]
        )

    assert (
        torch.cosine_similarity(compute_gradient(torch.bfloat16), compute_gradient(torch.float32), 0) > 0.98
    )


def test_wordpiece_caption_loses_only_case_and_unknown_characters(get_directory):
    texts = ["A Red dog, 25 runs.", "a 赤 dog", "dogs", "grass"]
    model, corpus = create_model(get_directory("blip"), texts, guide="none")
    sequences = np.split(corpus.train.token_ids, corpus.train.starts[1:])
    actual = [model.vocabulary.decode_tokens(token_ids[:-1]) for token_ids in sequences]
    assert actual == ["a red dog, 25 runs.", "a dog", "dogs", "grass"]


@torch.no_grad()
def test_context_equals_its_text_in_the_prompt(get_directory):
    model, corpus = create_model(get_directory("qwen2_5_vl"), prompt="Write.")
    images, batch = pack_corpus(corpus)
    context = torch.tensor(model.decoder.encode_texts(["brand: Puma."] * 2))
    expected_model, _ = create_model(get_directory("qwen2_5_vl"), prompt="Write. brand: Puma.")
    expected = expected_model.decoder(images, batch)
    torch.testing.assert_close(model.decoder(images._replace(context=context), batch), expected)


@torch.no_grad()
def test_only_adapters_and_terms_are_stored_and_they_restore_the_logits(get_directory, tmp_path):
    model, corpus = create_model(get_directory("llava"), backbone=None)
    expected = randomize_adapters(model.decoder)(*pack_corpus(corpus))
    model.save(tmp_path)
    assert len(load_file(tmp_path / "model.safetensors")) == 2 * 7 * 2 + 1  # layers, projections, factors
    rng_state = torch.get_rng_state()
    loaded_model = TrainedModel.load(tmp_path, CPU)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(loaded_model.decoder(*pack_corpus(corpus)), expected)
    assert loaded_model.vocabulary == model.vocabulary


def test_large_bfloat16_checkpoint_keeps_16_bits_and_computes_the_same(get_directory, monkeypatch):
    def compute_logits_and_gradients():
        model, corpus = create_model(get_directory("gemma3", torch.bfloat16))
        decoder = randomize_adapters(model.decoder).float()
        logits = decoder(*pack_corpus(corpus))
        gradients = torch.autograd.grad(logits.sin().mean(), get_trainable_parameters(decoder))
        folded_logits = model.fold_weights().decoder(*pack_corpus(corpus))
        is_compact = any(isinstance(module, CompactLinear) for module in decoder.modules())
        return is_compact, (logits, gradients, folded_logits)

    was_compact, expected = compute_logits_and_gradients()
    monkeypatch.setattr(auto_model, "MAX_FLOAT32_MEMORY_SHARE", 0)
    is_compact, actual = compute_logits_and_gradients()
    assert (was_compact, is_compact) == (False, True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_architecture_that_needs_an_unstored_feature_is_rejected(get_directory, monkeypatch):
    restore_inputs = vision_cache.EncoderOutputCache.restore_inputs

    def restore_without_deepstack(self, inputs, grid):
        inputs = restore_inputs(self, inputs, grid)
        inputs["mm_encoder_outputs"]["image"].deepstack_features = []
        return inputs

    monkeypatch.setattr(vision_cache.EncoderOutputCache, "restore_inputs", restore_without_deepstack)
    with pytest.raises(UserError, match="does not reproduce the logits of this qwen3_vl model"):
        create_model(get_directory("qwen3_vl"))


def test_architecture_whose_caption_attends_to_its_future_is_rejected(get_directory, monkeypatch):
    monkeypatch.setattr(continuations, "CAPTION_TOKEN_TYPES", {})
    with pytest.raises(UserError, match="does not reproduce the logits of this paligemma model"):
        create_model(get_directory("paligemma"))


def test_cache_that_changes_the_logits_is_not_used(get_directory, monkeypatch):
    monkeypatch.setattr(
        "transformers.cache_utils.DynamicLayer.reorder_cache",
        lambda self, parents: self.batch_select_indices(parents * 0),
    )
    model, _ = create_model(get_directory("llava"))
    assert model.decoder.continuation_classes == (Continuation, Continuation)


def test_architecture_without_stored_tokens_needs_a_backbone(get_directory):
    with pytest.raises(UserError, match="Set the decoder's `backbone`"):
        create_model(get_directory("git"), backbone=None)
