"""The trainer: its loss and schedule against reference values, initialization, convergence and stopping."""

import math
from operator import itemgetter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from guidecap.base.errors import UserError
from guidecap.compute import kernels
from guidecap.decoders.models import glstm
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.epochs import run_epochs
from guidecap.training.loss import backpropagate_cross_entropy
from guidecap.training.trainer import Trainer
from tests.decoders import factories
from tests.defaults import RECURRENT_DECODERS, load_config
from tests.training.factories import create_trainer


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_loss_and_gradient_match_torch_cross_entropy(label_smoothing):
    logits = torch.randn(9, 5, requires_grad=True)
    targets = torch.arange(9) % 5
    loss = backpropagate_cross_entropy(logits, targets, 0.25, label_smoothing)
    smoothed_loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=label_smoothing)
    torch.testing.assert_close(loss, F.cross_entropy(logits, targets, reduction="sum"))
    torch.testing.assert_close(logits.grad, torch.autograd.grad(smoothed_loss / 4, logits)[0])


def test_one_cycle_schedule_has_cosine_warmup_and_decay():
    trainer = create_trainer(lr=1.0)  # 60 steps, of which 18 are warmup
    for step in range(60):
        if step < 18:
            expected = 0.52 - 0.48 * math.cos(math.pi * step / 18)
        else:
            expected = 0.5 + 0.5 * math.cos(math.pi * (step - 18) / 42)
        assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(expected)
        trainer.optimizer.step()
        trainer.scheduler.step()


def test_cpu_feature_is_absent_if_torch_cannot_query_it(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert kernels.has_cpu_feature("avx512_bf16") is False


@pytest.mark.parametrize("name", RECURRENT_DECODERS)
def test_bfloat16_training_computes_products_and_gates_in_bfloat16(name):
    result_dtypes = set()

    class DtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.__name__.split(".")[0] in ("mm", "addmm", "sigmoid", "addcmul", "addcmul_", "_softmax"):
                result_dtypes.add(result.dtype)
            return result

    trainer = create_trainer(name, precision="bfloat16", batch=300)
    with DtypeRecorder():
        trainer.train_epoch(1)
    assert result_dtypes == {torch.bfloat16}


def test_validation_disables_dropout():
    trainer = create_trainer("stepwise")
    trainer.train_epoch(1)
    assert len({trainer.compute_metrics(trainer.corpus.val, np.arange(60))["loss"] for _ in range(3)}) == 1


def test_init_range_does_not_change_normalization_gains(monkeypatch):
    original_init = glstm.Model.__init__

    def initialize_with_norms(self, *arguments):
        original_init(self, *arguments)
        self.norms = nn.ModuleList([nn.LayerNorm(4), nn.LayerNorm((2, 4)), nn.RMSNorm(4)])

    monkeypatch.setattr(glstm.Model, "__init__", initialize_with_norms)
    decoder = create_trainer().decoder
    assert all((norm.weight == 1).all() for norm in decoder.norms)
    assert decoder.embedding.weight.abs().max() <= 0.1
    assert not decoder.image.bias.any()


def test_step_that_differs_from_forward_is_rejected(monkeypatch):
    original_step = glstm.Model.step

    def step_with_zero_tokens(self, tokens, parents, cache):
        return original_step(self, tokens * 0, parents, cache)

    monkeypatch.setattr(glstm.Model, "step", step_with_zero_tokens)
    with pytest.raises(UserError, match="`forward` and `step` give different logits"):
        create_trainer()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*RECURRENT_DECODERS, "transformer", "attention", "stepwise"])
def test_decoder_learns_to_condition_on_image(name, precision, tmp_path):
    trainer = create_trainer(name, precision=precision, epochs=10)
    history = trainer.fit_decoder(TrainingCheckpoint(tmp_path / "checkpoint"))
    unconditional_loss = (3 * np.log(2) + np.log(3)) / 5  # the minimum per token without the image
    assert min(metrics["val_loss"] for metrics in history) < 0.8 * unconditional_loss


def test_early_stopping_restores_best_epoch(tmp_path):
    decoder = create_trainer().decoder
    costs = [5, 3, 4, 3, 6, 1]

    def run_epoch(epoch, chunk_runner):
        decoder.bias.data.fill_(epoch)
        return {"cost": costs[epoch - 1]}

    checkpoint = TrainingCheckpoint(tmp_path / "checkpoint")
    history = run_epochs(
        decoder, [], run_epoch, range(1, 7), get_cost=itemgetter("cost"), patience=3, checkpoint=checkpoint
    )
    assert len(history) == 5
    assert decoder.bias[0] == 2


@pytest.mark.parametrize("name", ["lstm", "gated-rnn"])
@pytest.mark.parametrize("learning_rate", [30.0, 1e30])
def test_divergence_error_names_learning_rate(name, learning_rate, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*train\.lr"):
        create_trainer(name, lr=learning_rate).fit_decoder(TrainingCheckpoint(tmp_path / "checkpoint"))


def test_shared_masks_do_not_change_loss_without_dropout():
    def compute_epoch_loss(shared_masks):
        architecture = factories.create_architecture("lstm")
        overrides = {"train.dropout": 0, "train.precision": "float32", "train.shared_masks": shared_masks}
        trainer = Trainer(factories.create_corpus(architecture), architecture, load_config(overrides).train)
        assert trainer.decoder.shared_masks == shared_masks
        return trainer.train_epoch(1)

    assert compute_epoch_loss(True) == pytest.approx(compute_epoch_loss(False), rel=1e-4)
