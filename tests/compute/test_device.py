"""Device selection, and the GPU code paths on a simulated device."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from scipy import sparse

from guidecap.base.errors import UserError
from guidecap.captioner import probe
from guidecap.compute import device, process
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.attention import compute_attention_maps
from guidecap.generation.generator import CaptionGenerator
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import BackboneEncoder, SmolVlmEncoder
from guidecap.images.inputs import open_image
from guidecap.pretrained.hub import TINY_RANDOM
from guidecap.pretrained.tokenizer import ChatTokenizer
from guidecap.semantic.cca import Cca, TrainingPairs
from guidecap.semantic.guides import NoGuide
from guidecap.semantic.retrieval import find_nearest_keys
from guidecap.text.corpus import Vocabulary
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.self_critical import SelfCriticalTrainer
from guidecap.training.trainer import Trainer
from tests.decoders import factories
from tests.defaults import load_config
from tests.fake_device import DEVICE, use_fake_device


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        (lambda tensor: tensor + torch.ones(3), "mixes"),
        (lambda tensor: (tensor * 2).numpy(), "numpy"),
        (lambda tensor: tensor.double(), "float64"),
        (lambda tensor: torch.channel_shuffle(tensor.view(1, 3, 1), 3), "MPS has no channel_shuffle"),
    ],
)
def test_fake_device_rejects_unsupported_operations(operation, expected_message):
    with use_fake_device(), pytest.raises(AssertionError, match=expected_message):
        operation(torch.ones(3).to(DEVICE))


def create_trainer(decoder_name, batch_size=10):
    architecture = factories.create_architecture(decoder_name)
    config = load_config({"train.epochs": 1, "train.batch": batch_size})
    return Trainer(factories.create_corpus(architecture, 36, DEVICE), architecture, config.train)


def create_vocabulary(architecture):
    captions = [list("abcdefg")]
    if architecture.checkpoint:
        return Vocabulary.fit_byte_level(captions, [0], ChatTokenizer(architecture.checkpoint).list_tokens())[
            0
        ]
    return Vocabulary.fit_captions(captions, [0], " ")[0]


@pytest.mark.parametrize("decoder_name", ["ret-glstm", "gated-rnn", "transformer", "smolvlm"])
def test_decoder_trains_resumes_decodes_and_reloads_on_device(decoder_name, tmp_path):
    with use_fake_device() as gpu:
        trainer = create_trainer(decoder_name)
        history = trainer.fit_decoder(TrainingCheckpoint(tmp_path / "train"))
        assert create_trainer(decoder_name).fit_decoder(TrainingCheckpoint(tmp_path / "train")) == history

        corpus = trainer.corpus
        architecture = factories.create_architecture(decoder_name)
        vocabulary = create_vocabulary(architecture)
        model = TrainedModel(decoder_name, architecture, corpus.sizes, vocabulary, [trainer.decoder])
        config = load_config({"reinforce.epochs": 1, "reinforce.samples": 2})
        self_critical_trainer = SelfCriticalTrainer(model, corpus, config.reinforce, torch.float32)
        self_critical_trainer.fit_member(0, 0, TrainingCheckpoint(tmp_path / "reinforce"))

        model.save(tmp_path)
        loaded_model = TrainedModel.load(tmp_path, DEVICE)
        for decode_params in config.decode, load_config({"decode.top_p": 0.9}).decode:
            expected = list(CaptionGenerator(model, NoGuide(), decode_params)(corpus.images, torch.arange(3)))
            loaded_generator = CaptionGenerator(loaded_model, NoGuide(), decode_params)
            assert list(loaded_generator(corpus.images, torch.arange(3))) == expected
            assert all(map(gpu.has_tensor, loaded_model.decoder.parameters()))
        attention_maps = list(compute_attention_maps(loaded_model, corpus.images, [0], [[1, 2]]))
        assert len(attention_maps) == (decoder_name == "transformer")


@pytest.mark.parametrize("decoder_name", ["ret-glstm", "gated-rnn"])
def test_training_step_does_not_synchronize_with_host(decoder_name):
    def count_epoch_syncs(batch_size):
        with use_fake_device() as gpu:
            trainer = create_trainer(decoder_name, batch_size)
            gpu.sync_count = 0
            trainer.train_epoch(1)
            return gpu.sync_count

    assert 0 < count_epoch_syncs(batch_size=3) == count_epoch_syncs(batch_size=10)


@pytest.mark.parametrize("resolve_encoder", [BackboneEncoder.resolve, SmolVlmEncoder.resolve])
def test_backbone_on_device_runs_in_calling_thread(resolve_encoder):
    threads = set()

    def compute_grids(target_device):
        image = probe.create_probe_image()
        encoder = resolve_encoder(TINY_RANDOM)
        backbone = Backbone(encoder, target_device, torch.float32, probe_image=image, grid_side=2)
        backbone.network.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
        return np.stack([embedding.grid for _, embedding in backbone.embed_images([image] * 40, open_image)])

    with use_fake_device():
        device_grids = compute_grids(DEVICE)
    assert threads == {threading.current_thread()}
    np.testing.assert_allclose(device_grids, compute_grids(factories.CPU), atol=0.01, rtol=0.01)


def test_cca_and_retrieval_on_device_match_cpu():
    rng = np.random.default_rng(0)
    features = rng.random((30, 8), np.float32)
    tfidf = sparse.csr_array(rng.random((60, 6), np.float32))

    def compute_results(target_device):
        pairs = TrainingPairs(features, np.arange(60) // 2, tfidf)
        space = Cca(pairs, load_config({"cca.dim": 3}).cca, target_device).space
        embeddings = torch.from_numpy(space.embed_images(features)).to(target_device)
        return space.correlations, find_nearest_keys(embeddings, embeddings, 4).cpu().numpy()

    with use_fake_device():
        device_results = compute_results(DEVICE)
    np.testing.assert_equal(device_results, compute_results(factories.CPU))


def test_gpu_without_kernels_is_rejected_with_driver_requirement(monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nDetails")

    monkeypatch.setenv("GUIDECAP_DEVICE", "cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(torch.Tensor, "item", raise_cuda_error)
    expected_message = r"no kernel image .* device\. This torch needs a driver for CUDA 13\.0"
    with pytest.raises(UserError, match=expected_message):
        device.find_device()


def test_cpu_fallback_is_logged_if_nvidia_driver_exists(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("GUIDECAP_DEVICE")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(process, "is_standalone", True)
    monkeypatch.setattr(device, "NVIDIA_DRIVER", tmp_path)
    device._fall_back_to_cpu.cache_clear()
    assert device.find_device() == factories.CPU
    assert "torch cannot use this machine's GPU" in capsys.readouterr().err


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (...)")])
def test_out_of_memory_is_retried_with_a_smaller_batch(error):
    def run_batch(batch_size):
        if batch_size > 2:
            raise error
        return batch_size

    assert device.retry_with_smaller_batch(run_batch, 8) == (2, 2)


def test_other_runtime_errors_are_not_retried():
    with pytest.raises(RuntimeError, match="shape"):
        device.retry_with_smaller_batch(lambda batch_size: torch.ones(batch_size).view(3), 8)


def test_exact_convolutions_work_after_the_host_sets_fp32_precision(request):
    cudnn = torch.backends.cudnn
    request.addfinalizer(partial(setattr, cudnn.rnn, "fp32_precision", cudnn.rnn.fp32_precision))
    cudnn.rnn.fp32_precision = "ieee"
    with device.use_exact_convolutions(torch.device("cuda")):
        assert (cudnn.conv.fp32_precision, cudnn.deterministic) == ("ieee", True)
    assert (cudnn.conv.fp32_precision, cudnn.deterministic) == ("tf32", False)


def test_cudnn_can_be_disabled_after_the_host_sets_fp32_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    with device.disable_cudnn():
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled
