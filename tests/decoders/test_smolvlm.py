"""The pretrained decoder against the model, processor and tokenizer of transformers."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from guidecap.base.errors import UserError
from guidecap.base.files import write_json
from guidecap.captioner.images import build_image_table
from guidecap.captioner.probe import create_probe_image
from guidecap.compute.device import autocast
from guidecap.decoders import prefix_attention
from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Sizes, pack_batch
from guidecap.decoders.trained import TrainedModel
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import SmolVlmEncoder
from guidecap.images.inputs import open_image
from guidecap.pretrained import llama, smolvlm
from guidecap.pretrained.hub import SMOLVLM, TINY_RANDOM, Checkpoint
from guidecap.pretrained.smolvlm import VisionEncoder, load_model
from guidecap.pretrained.tokenizer import ChatTokenizer
from guidecap.pretrained.vision_transformer import resize_positions
from guidecap.semantic.guides import NoGuide
from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.training.optimizers import get_trainable_parameters
from tests.decoders import factories
from tests.defaults import load_config

CHECKPOINT_REFERENCES = [TINY_RANDOM, pytest.param(SMOLVLM, marks=pytest.mark.slow)]
CAPTIONS = ["L'été: 2000 chiens à Noël!", "赤い円があります。", "It says <end_of_utterance> 🐕", "A dog."]


def encode_captions(checkpoint, texts, image_indices):
    """Return the tokenizer of `checkpoint`, its vocabulary, and the encoded `texts`."""
    tokenizer = ChatTokenizer(checkpoint)
    token_lists = tokenizer.tokenize_captions(texts)
    vocabulary, captions = Vocabulary.fit_byte_level(token_lists, image_indices, tokenizer.list_tokens())
    return tokenizer, vocabulary, captions


def compute_logits_by_caption(checkpoint, images, captions, **overrides):
    """Run a decoder with random adapters on one batch. Return each caption's logits, and the decoder."""
    block = load_config().decoders["smolvlm"] | {"guide": "none"} | overrides
    architecture = Architecture.resolve_block(block, factories.CUSTOM_DECODER_DIRECTORY)
    requirements = architecture.requirements
    encoder = SmolVlmEncoder(checkpoint, requirements.grid_encoder.options)
    backbone = Backbone(encoder, factories.CPU, torch.float32, grid_side=requirements.grid_side)
    embeddings = [embedding for _, embedding in backbone.embed_images(images, open_image)]
    image_table, _ = build_image_table(embeddings, NoGuide(), factories.CPU)
    image_inputs, batch = pack_batch(image_table, captions, np.arange(len(captions)))
    decoder = architecture.attach_checkpoint(checkpoint).build_decoder(Sizes(0, 0, 0)).eval()
    torch.manual_seed(0)
    for parameter in get_trainable_parameters(decoder):
        parameter.normal_(std=0.5 / max(parameter.shape) ** 0.5)
    logits = decoder(image_inputs, batch)
    return [logits[batch.sentence == batch_row] for batch_row in np.argsort(batch.caption_indices)], decoder


def apply_tuning(reference_model, decoder, image_size):
    """Merge the adapters of `decoder`, and resize the position table for `image_size`."""
    embeddings = reference_model.model.vision_model.embeddings
    embeddings.num_patches_per_side = image_size // embeddings.patch_size
    table = resize_positions(embeddings.position_embedding.weight, embeddings.num_patches_per_side)
    # Idefics3 computes the row indices in float32, which is inexact unless the side is a power of 2.
    embeddings.position_embedding.forward = lambda _: table
    for name, (down_projection, up_projection) in decoder.get_adapter_weights().items():
        reference_model.get_submodule(name).weight += 2 * up_projection @ down_projection


@pytest.mark.parametrize("reference", CHECKPOINT_REFERENCES)
def test_tokenization_round_trips_any_caption(reference):
    _, vocabulary, captions = encode_captions(Checkpoint.resolve_reference(reference), CAPTIONS, range(4))
    sequences = np.split(captions.token_ids, captions.lengths.cumsum()[:-1])
    assert [vocabulary.decode_tokens(token_ids[:-1]) for token_ids in sequences] == CAPTIONS


def test_equal_length_captions_get_nonzero_length_deviation():
    checkpoint = Checkpoint.resolve_reference(TINY_RANDOM)
    _, vocabulary, _ = encode_captions(checkpoint, ["A dog at the lake."] * 7, range(7))
    assert (vocabulary.length_mean, vocabulary.length_deviation, vocabulary.max_length) == (20, 5, 38)


@pytest.mark.parametrize(
    ("prefix", "expected_banned_text"),
    [("in 200", ""), ("1. 1. 1. 1", "."), ("Voila Voi", "l"), ("bye now, bye", "")],
)
def test_only_repetitions_absent_from_training_captions_are_banned(prefix, expected_banned_text):
    checkpoint = Checkpoint.resolve_reference(TINY_RANDOM)
    tokenizer, vocabulary, _ = encode_captions(checkpoint, ["bye then, bye then"], [0])
    (tokens,) = tokenizer.tokenize_captions([prefix])
    history = np.array([[vocabulary.tokens.index(token) for token in tokens[1:]]])
    _, banned_token_ids = vocabulary.constraints.find_banned_tokens(history)
    assert vocabulary.decode_tokens(set(banned_token_ids)) == expected_banned_text


@pytest.mark.parametrize(("image_size", "encoder_layers"), [(32, 0), (16, 0), (32, 1), (16, 2)])
@torch.no_grad()
def test_captions_that_share_an_image_match_separate_forward_passes(image_size, encoder_layers):
    checkpoint = Checkpoint.resolve_reference(TINY_RANDOM)
    images = [create_probe_image(), create_probe_image().rotate(90)]
    image_indices = [1, 0, 1, 1]
    tokenizer, _, captions = encode_captions(checkpoint, CAPTIONS, image_indices)
    logits_by_caption, decoder = compute_logits_by_caption(
        checkpoint, images, captions, image_size=image_size, encoder_layers=encoder_layers
    )

    reference_model = load_model(checkpoint)
    apply_tuning(reference_model, decoder, image_size)
    image_token_id = tokenizer.tokenizer.token_to_id("~")
    reference_model.config.image_token_id = image_token_id
    reference_model.model.image_token_id = image_token_id
    ids_before_image, ids_after_image, ids_after_guide = tokenizer.encode_prompt("Write a short caption.")
    prompt_ids = [
        *ids_before_image,
        *[image_token_id] * (image_size // 16) ** 2,
        *ids_after_image,
        *ids_after_guide,
    ]
    for text, image_index, actual in zip(CAPTIONS, image_indices, logits_by_caption, strict=True):
        (tokens,) = tokenizer.tokenize_captions([text])
        input_ids = torch.tensor([[*prompt_ids, *map(tokenizer.tokenizer.token_to_id, tokens)]])
        resized_image = images[image_index].resize((image_size, image_size), Image.Resampling.LANCZOS)
        pixels = np.array(resized_image) / np.float32(127.5) - 1
        pixel_values = torch.tensor(pixels).permute(2, 0, 1)[None, None]
        reference_logits = reference_model(input_ids, pixel_values=pixel_values).logits
        expected = reference_logits[0, -len(actual) :, tokenizer.checkpoint_token_ids]
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@torch.no_grad()
def test_keyword_guide_equals_its_words_written_in_the_prompt():
    architecture = factories.create_architecture("smolvlm")
    decoder = factories.create_model(architecture, vocabulary_size=8).decoder
    image_table = factories.create_image_table(architecture, 3)
    image_table.guide_values[:] = torch.tensor([[0, 0.3, 0.9, 0, 0.5, 0], [0] * 6, [0, 0, 0, 0.2, 0, 0.7]])
    captions = EncodedCaptions.pack_sequences([[3, 1, 4]] * 3, range(3))
    images, batch = pack_batch(image_table, captions, np.arange(3))
    logits = decoder(images, batch)

    for image_index, words in enumerate([" Puma shoe red", "", " multicolored été"]):
        prompt = f"Write a short caption. Likely words:{words}"
        unguided_architecture = factories.create_architecture("smolvlm", guide="none", prompt=prompt)
        unguided_decoder = factories.create_model(unguided_architecture, vocabulary_size=8).decoder
        unguided_decoder.load_state_dict(decoder.state_dict(), strict=False)
        expected = unguided_decoder(*pack_batch(image_table, captions, np.array([image_index])))
        torch.testing.assert_close(logits[batch.sentence == image_index], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("guide", ["embedding", "retrieval", "keywords"])
@torch.no_grad()
def test_stored_model_reads_its_guide(guide, tmp_path):
    architecture = factories.create_architecture("smolvlm", guide=guide)
    model = factories.create_model(architecture, vocabulary_size=8)
    model.save(tmp_path)
    loaded_decoder = TrainedModel.load(tmp_path, factories.CPU).decoder
    corpus = factories.create_corpus(architecture)
    images, batch = pack_batch(corpus.images, corpus.train, np.arange(5))
    expected = model.decoder(images, batch)
    torch.testing.assert_close(loaded_decoder(images, batch), expected)
    assert not torch.allclose(
        loaded_decoder(images._replace(guides=-images.guides), batch), expected, atol=0.01
    )


@pytest.mark.slow
@torch.no_grad()
def test_logits_match_transformers_model_and_processor():
    from transformers import AutoModelForImageTextToText, AutoProcessor

    checkpoint = Checkpoint.resolve_reference(SMOLVLM)
    text = "Two dogs, aged 10, play."
    image = create_probe_image().resize((384, 384))
    tokenizer, _, captions = encode_captions(checkpoint, [text, "Rings."], [0, 0])
    (actual, _), decoder = compute_logits_by_caption(checkpoint, [image], captions, image_size=384)

    processor = AutoProcessor.from_pretrained(SMOLVLM, revision=checkpoint.revision, do_image_splitting=False)
    processor.image_seq_len = 36
    processor.image_processor.max_image_size = {"longest_edge": 384}
    content = [{"type": "image"}, {"type": "text", "text": "Write a short caption."}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=f"{prompt} {text}", images=[image], do_resize=False, return_tensors="pt")
    reference_model = AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, revision=checkpoint.revision, dtype=torch.float32
    )
    apply_tuning(reference_model, decoder, 384)
    expected = reference_model(**inputs).logits[0, -len(actual) :, tokenizer.checkpoint_token_ids]
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)  # the grid is rounded to float16


def test_only_adapters_are_trained_and_saved(tmp_path):
    model = factories.create_model(factories.create_architecture("smolvlm", guide="none"), vocabulary_size=7)
    model.save(tmp_path)
    saved_weights = load_file(tmp_path / "model.safetensors")
    expected_count = 2 * 7 * 2  # layers, projections, factors
    assert len(saved_weights) == len(get_trainable_parameters(model.decoder)) == expected_count
    assert all(8 in weight.shape for weight in saved_weights.values())


def test_positions_of_a_smaller_tile_are_interpolated_at_the_patch_centers():
    rows_and_columns = torch.cartesian_prod(torch.arange(6), torch.arange(6))
    expected = torch.cartesian_prod(*[torch.tensor([0.25, 1.75, 3.25, 4.75])] * 2)
    torch.testing.assert_close(resize_positions(rows_and_columns, 4), expected)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"image_size": 24}, "image_size=24 is not a multiple of 16"),
        ({"encoder_layers": 3}, "exceeds the 2 layers"),
    ],
)
def test_encoder_option_that_the_checkpoint_cannot_take_is_rejected(options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        VisionEncoder(Checkpoint.resolve_reference(TINY_RANDOM), **options)


def test_unimplemented_language_model_is_rejected_before_weights_are_fetched(tmp_path):
    config = {"model_type": "idefics3", "vision_config": {}, "text_config": {"rope_scaling": {"factor": 8}}}
    write_json(tmp_path / "config.json", config)
    with pytest.raises(UserError, match=r"text_config.rope_scaling.*model: huggingface"):
        VisionEncoder(Checkpoint("owner/name", "main", tmp_path))


def create_decoder_with_tuned_encoder():
    """Return a decoder in eval mode with `encoder_layers=2`, and a batch with 16 patches per image."""
    architecture = factories.create_architecture("smolvlm", encoder_layers=2)
    decoder = factories.create_model(architecture, vocabulary_size=8, weight_std=0.05).decoder
    corpus = factories.create_corpus(architecture)
    images, batch = pack_batch(corpus.images, corpus.train, np.arange(5))
    return decoder, images._replace(grid=torch.randn(5, 16, 32)), batch


def test_bfloat16_autocast_approximates_float32_gradients():
    decoder, images, batch = create_decoder_with_tuned_encoder()

    def compute_gradient(dtype):
        with autocast(factories.CPU, dtype):
            loss = torch.nn.functional.cross_entropy(decoder(images, batch), batch.targets)
        gradients = torch.autograd.grad(loss, get_trainable_parameters(decoder))
        return torch.cat([gradient.flatten() for gradient in gradients])

    gradient = compute_gradient(torch.bfloat16)
    expected_gradient = compute_gradient(torch.float32)
    assert not torch.equal(gradient, expected_gradient)
    assert torch.cosine_similarity(gradient, expected_gradient, 0) > 0.98


def compute_gradients_and_saved_size(module, *inputs):
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        outputs = module(*inputs)
    return torch.autograd.grad(outputs.sin().sum(), get_trainable_parameters(module)), sum(saved_sizes)


def test_recomputation_preserves_gradients_and_stores_fewer_activations(monkeypatch):
    architecture = factories.create_architecture("smolvlm")
    decoder = factories.create_model(architecture, vocabulary_size=8).decoder
    corpus = factories.create_corpus(architecture)
    inputs = pack_batch(corpus.images, corpus.train, np.arange(5))
    expected_gradients, default_saved_size = compute_gradients_and_saved_size(decoder, *inputs)
    monkeypatch.setattr(llama, "MAX_TOKENS_WITHOUT_RECOMPUTE", 0)
    gradients, saved_size = compute_gradients_and_saved_size(decoder, *inputs)
    torch.testing.assert_close(gradients, expected_gradients)
    assert saved_size < default_saved_size / 5


def test_tuned_encoder_layers_are_recomputed_in_eval_mode(monkeypatch):
    """Self-critical training computes its gradients in eval mode."""
    decoder, images, batch = create_decoder_with_tuned_encoder()
    expected_gradients, default_saved_size = compute_gradients_and_saved_size(decoder, images, batch)
    monkeypatch.setattr(smolvlm, "MAX_SAVED_ELEMENTS", 0)
    gradients, saved_size = compute_gradients_and_saved_size(decoder, images, batch)
    torch.testing.assert_close(gradients, expected_gradients)
    assert saved_size < default_saved_size


@torch.no_grad()
def test_cache_prunes_slots_of_discarded_beams():
    architecture = factories.create_architecture("smolvlm")
    decoder = factories.create_model(architecture, vocabulary_size=8).decoder
    cache = decoder.start(factories.create_image_table(architecture, 2).select_images(torch.arange(2)))
    parents = torch.arange(20) // 10
    for _ in range(40):
        _, cache = decoder.step(torch.arange(20), parents, cache)
        parents = torch.arange(20) // 10 * 10  # each image's first beam is the parent of all 10
    slot_count = cache.attention_mask.shape[1]
    assert slot_count <= cache.sequence_length + 10 * prefix_attention.PRUNE_INTERVAL_STEPS


def test_other_model_family_is_rejected_before_weights_are_fetched(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match=r"owner/name is a bert model\. Choose a SmolVLM checkpoint"):
        load_model(Checkpoint("owner/name", "main", tmp_path))


@torch.no_grad()
def test_folded_model_has_the_same_logits_and_does_not_read_its_adapters():
    architecture = factories.create_architecture("smolvlm")
    model = factories.create_model(architecture, vocabulary_size=8, weight_std=0.1)
    corpus = factories.create_corpus(architecture)
    inputs = pack_batch(corpus.images, corpus.train, np.arange(3))
    expected = model.decoder(*inputs)
    model.fold_weights()
    for parameter in get_trainable_parameters(model.decoder):
        parameter.fill_(torch.nan)
    torch.testing.assert_close(model.decoder(*inputs), expected, atol=1e-4, rtol=0)
