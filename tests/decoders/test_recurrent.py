"""Each recurrent decoder against the equations of its paper, evaluated on one caption at a time."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Sizes, pack_batch
from guidecap.decoders.models import glstm
from guidecap.text.corpus import END, EncodedCaptions
from tests.decoders import factories
from tests.defaults import RECURRENT_DECODERS, load_config

ARCHITECTURES = [
    *map(factories.create_architecture, RECURRENT_DECODERS),
    factories.create_architecture("gated-rnn", depth=1),
    factories.create_architecture("gated-rnn", depth=3),
    factories.create_architecture("gated-rnn", image="always"),
    factories.create_architecture("gated-rnn", image="first"),
]
SEQUENCES = [[3, 1], [2, 2, 4, 1, 6], [5], [1, 2, 3, 4, 5]]


def run_reference_glstm(weights, params, image, guide, token_ids):
    """Evaluate eq. 10-14 of Jia et al., with the symbols of the paper."""
    W_ix, W_fx, W_ox, W_cx = weights["word_input.weight"].chunk(4)
    W_im, W_fm, W_om, W_cm = weights["recurrent.weight"].chunk(4)
    W_iq, W_fq, W_oq, W_cq = weights.get("guide.weight", torch.zeros(4 * params.hidden, 0)).chunk(4)
    b_i, b_f, b_o, b_c = weights["bias"].chunk(4)
    g = image if params.guide == "image" else guide
    g = 2 * g / g.norm()
    m = torch.zeros(params.hidden)
    c = torch.zeros(params.hidden)
    image_embedding = weights["image.weight"] @ image + weights["image.bias"]
    outputs = []
    for x in [image_embedding, *weights["embedding.weight"][token_ids]]:
        i = torch.sigmoid(W_ix @ x + W_im @ m + W_iq @ g + b_i)
        f = torch.sigmoid(W_fx @ x + W_fm @ m + W_fq @ g + b_f)
        o = torch.sigmoid(W_ox @ x + W_om @ m + W_oq @ g + b_o)
        c = f * c + i * torch.tanh(W_cx @ x + W_cm @ m + W_cq @ g + b_c)
        m = o * c
        outputs.append(m)
    return outputs[1:]


def run_reference_gated_rnn(weights, params, image, guide, token_ids):
    """Evaluate eq. 4 of the memory-gated RNN, with the symbols of the paper."""
    W_h, *W_g = weights["layers.0.weight"].split(params.hidden)
    b_h, *b_g = weights["layers.0.bias"].split(params.hidden)
    h = torch.zeros(params.hidden)
    outputs = []
    for t, x in enumerate(weights["embedding.weight"][token_ids]):
        if params.image == "gated":
            g = torch.sigmoid(W_g[0] @ h + b_g[0])
        else:
            g = float(params.image == "always" or t == 0)
        image_input = g * (weights["image.weight"] @ image + weights["image.bias"])
        h = torch.relu(weights["word_input.weight"] @ x + W_h @ h + image_input + b_h)
        for layer_index in range(1, params.depth):
            h = torch.relu(
                weights[f"layers.{layer_index}.weight"] @ h + weights[f"layers.{layer_index}.bias"]
            )
        outputs.append(h)
    return outputs


def compute_reference_log_probabilities(decoder, params, image_table, image_index, token_ids):
    weights = dict(decoder.named_parameters())
    image = 0.7 * (image_table.features[image_index] - decoder.feature_mean)
    run_reference = run_reference_glstm if params.model == "glstm" else run_reference_gated_rnn
    outputs = run_reference(weights, params, image, image_table.guide_values[image_index], [END, *token_ids])
    logits = [weights["output.weight"] @ output + weights["output.bias"] for output in outputs]
    return torch.stack(logits).log_softmax(1)


def pack_sample_batch(image_table, image_indices=range(4)):
    captions = EncodedCaptions.pack_sequences(SEQUENCES, image_indices)
    return pack_batch(image_table, captions, np.arange(len(SEQUENCES)))


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: str(architecture.params))
def test_packed_batch_matches_reference_loss_and_gradients(architecture, is_fused):
    (decoder,) = factories.create_model(architecture, vocabulary_size=7).members
    image_table = factories.create_image_table(architecture, 3)
    assert decoder.is_fused_unroll_verified
    decoder.is_fused_unroll_verified = is_fused
    image_indices = [2, 0, 1, 0]
    images, batch = pack_sample_batch(image_table, image_indices)
    loss = F.cross_entropy(decoder(images, batch), batch.targets, reduction="sum")

    expected_loss = 0
    for image_index, token_ids in zip(image_indices, SEQUENCES, strict=True):
        log_probabilities = compute_reference_log_probabilities(
            decoder, architecture.params, image_table, image_index, token_ids
        )
        expected_loss -= log_probabilities[range(len(token_ids) + 1), [*token_ids, END]].sum()
    torch.testing.assert_close(loss, expected_loss)
    gradients = torch.autograd.grad(loss, list(decoder.parameters()))
    expected_gradients = torch.autograd.grad(expected_loss, list(decoder.parameters()))
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "modify_state",
    [
        lambda hidden, cell: (hidden.tanh(), cell),
        lambda hidden, cell: (hidden, cell.clamp(-1.5, 1.5)),
        lambda hidden, cell: (hidden, cell.detach()),
        lambda hidden, cell: (F.dropout(hidden, 0.1), cell),
    ],
    ids=["tanh", "clamp", "gradient only", "dropout"],
)
def test_fused_unroll_is_disabled_for_modified_equation(modify_state, monkeypatch, capsys):
    apply_original_cell = glstm._apply_cell
    architecture = factories.create_architecture("lstm")
    monkeypatch.setattr(glstm, "_apply_cell", lambda *inputs: modify_state(*apply_original_cell(*inputs)))
    (decoder,) = factories.create_model(architecture, vocabulary_size=7).members
    assert not decoder.is_fused_unroll_verified
    assert "training runs `advance`" in capsys.readouterr().err
    monkeypatch.delattr(glstm, "FusedGlstm")
    images, batch = pack_sample_batch(factories.create_image_table(architecture, 4))
    decoder(images, batch).sum().backward()
    assert decoder.recurrent.weight.grad.any()


def test_fused_unroll_is_disabled_if_torch_operator_is_missing(monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "sigmoid_backward", None)
    (decoder,) = factories.create_model(factories.create_architecture("gated-rnn"), vocabulary_size=7).members
    assert not decoder.is_fused_unroll_verified


@pytest.mark.parametrize("member_count", [1, 3])
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: str(architecture.params))
@torch.no_grad()
def test_step_returns_mean_of_member_probabilities(architecture, member_count):
    model = factories.create_model(architecture, vocabulary_size=7, member_count=member_count)
    image_table = factories.create_image_table(architecture, 1)
    member_log_probabilities = [
        compute_reference_log_probabilities(member, architecture.params, image_table, 0, [3, 1, 4])
        for member in model.members
    ]
    mean_probabilities = torch.stack(member_log_probabilities).exp().mean(0)
    decoder = model.decoder
    row_indices = torch.tensor([0])
    cache = decoder.start(image_table.select_images(row_indices))
    for token_id, expected in zip([END, 3, 1, 4], mean_probabilities, strict=True):
        logits, cache = decoder.step(torch.tensor([token_id]), row_indices, cache)
        torch.testing.assert_close(logits[0].softmax(0), expected)


@pytest.mark.parametrize(
    ("name", "guide_width", "expected_millions"), [("emb-glstm", 200, 3.1), ("ret-glstm", 3000, 5.9)]
)
def test_parameter_count_matches_paper(name, guide_width, expected_millions):
    architecture = Architecture.resolve_block(
        load_config().decoders[name], factories.CUSTOM_DECODER_DIRECTORY
    )
    decoder = architecture.build_decoder(Sizes(words=2536, features=4096, guide=guide_width))
    parameter_count = sum(parameter.numel() for parameter in decoder.parameters())
    assert parameter_count / 1e6 == pytest.approx(expected_millions, abs=0.06)


@pytest.mark.parametrize("name", RECURRENT_DECODERS)
def test_training_step_uses_no_cpu_tensor(name):
    """The meta device rejects CPU tensors, as a GPU does."""
    architecture = factories.create_architecture(name)
    meta_device = torch.device("meta")
    (decoder,) = factories.create_model(architecture, vocabulary_size=7).members
    assert decoder.is_fused_unroll_verified
    images, batch = pack_sample_batch(factories.create_image_table(architecture, 4, device=meta_device))
    decoder.to(meta_device)(images, batch).sum().backward()
    assert {parameter.grad.device for parameter in decoder.parameters()} == {meta_device}
