"""Train the selected decoder, and keep the epoch that is best on val."""

import math
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.files import write_csv, write_json
from guidecap.base.progress import log_message
from guidecap.compute import distributed
from guidecap.compute.device import find_device, format_precision
from guidecap.compute.process import retain_freed_memory
from guidecap.decoders.architecture import Architecture
from guidecap.decoders.trained import TrainedModel
from guidecap.images.hdf5 import read_origin
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.model_spec import ModelSpec
from guidecap.text.corpus import Vocabulary
from guidecap.training.checkpoints import open_checkpoints, prune_extendable_runs
from guidecap.training.epochs import EpochMetrics, History
from guidecap.training.monitor import TrainingMonitor
from guidecap.training.optimizers import get_trainable_parameters
from guidecap.training.params import TrainParams
from guidecap.training.settings import resolve_training_settings
from guidecap.training.trainer import Trainer, load_corpus


def main(
    decoder_name: str,
    block: dict[str, Any],
    params: TrainParams,
    *,
    checkpoint_directory: Path,
    extendable_directory: Path,
) -> None:
    retain_freed_memory()
    device = find_device()
    architecture = Architecture.resolve_block(block, paths.DECODERS, section=f"decoders.{decoder_name}")
    corpus = load_corpus(device)
    if checkpoint_reference := ModelSpec.load(paths.CHECKPOINT_SPEC).pinned_reference:
        architecture = architecture.attach_checkpoint(Checkpoint.resolve_reference(checkpoint_reference))

    settings = resolve_training_settings(corpus, architecture.model_class, params)
    epochs_text = {0: "no epochs", 1: "one epoch"}.get(settings.epochs, f"up to {settings.epochs} epochs")
    if settings.max_epoch_factor > 1:
        epochs_text = f"{settings.epochs} to {settings.epochs * settings.max_epoch_factor} epochs"
    uses_guide_scale = architecture.params.guide != "none" and architecture.checkpoint is None
    guide_text = f", with guides of norm {settings.guide_scale:g}" if uses_guide_scale else ""
    log_message(
        f"train: {len(corpus.train):,} captions, in batches of {settings.batch} "
        f"for {epochs_text}{guide_text}."
    )

    vocabulary = Vocabulary.load(paths.TEXT)
    members = []
    histories = []
    with (
        distributed.join_process_group(device),
        open_checkpoints(
            extendable_directory if settings.is_extendable else checkpoint_directory, device
        ) as get_checkpoint,
    ):
        monitor = TrainingMonitor(corpus, vocabulary) if distributed.is_local_main_process() else None
        if monitor:
            log_message(
                f"train: watch {monitor.output_directory}/captions.txt, "
                f"or `dvc plots show {monitor.output_directory}/plots -x epoch`."
            )
        for member_index in range(settings.members):
            trainer = Trainer(corpus, architecture, params, member_index)
            member_text = f", member {member_index + 1} of {settings.members}" if settings.members > 1 else ""
            parameter_count = sum(
                parameter.numel() for parameter in get_trainable_parameters(trainer.decoder)
            )
            hardware = format_precision(device, trainer.dtype)
            log_message(f"train: {decoder_name}{member_text}, {parameter_count:,} parameters, in {hardware}.")
            histories.append(trainer.fit_decoder(get_checkpoint(member_index), monitor))
            members.append(trainer.decoder)
        best_row = min(histories[0], key=trainer.get_cost)
        if monitor:  # the members now have the weights of their best epoch
            monitor.write_captions(members[0], best_row["epoch"])
        if distributed.is_local_main_process():
            TrainedModel(decoder_name, architecture, corpus.sizes, vocabulary, members).save(paths.TRAINED)
            write_summary(parameter_count * settings.members, histories[0], best_row, hardware)
        if settings.is_extendable and distributed.get_rank() == 0:
            prune_extendable_runs(extendable_directory)


def write_summary(parameter_count: int, history: History, best_row: EpochMetrics, hardware: str) -> None:
    """Write train.json and curves.csv. For an ensemble, `history` is that of the first member.

    `score` copies both files to metrics/: `dvc push` skips outputs that git tracks, so a stage with such an
    output cannot be restored from another machine's run cache.
    """
    feature_origin = read_origin(paths.FEATURES)
    summary = {
        "parameters": parameter_count,
        "best_epoch": best_row["epoch"],
        "val_perplexity": round(math.exp(best_row["val_loss"]), 2),
        "hardware": {"features": f"{feature_origin.precision} on {feature_origin.device}", "train": hardware},
    }
    write_json(paths.TRAINED / "train.json", summary)
    write_csv(paths.TRAINED / "curves.csv", history)
