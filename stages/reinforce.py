"""Fine-tune the model for CIDEr-D by self-critical training, or copy it if `reinforce.epochs` is 0."""

import shutil
from operator import itemgetter
from pathlib import Path

from guidecap.base import paths
from guidecap.base.files import read_json, write_csv, write_json
from guidecap.base.progress import log_message
from guidecap.base.schema import Precision
from guidecap.compute.process import retain_freed_memory
from guidecap.training.params import ReinforceParams


def main(params: ReinforceParams, seed: int, precision: Precision, *, checkpoint_directory: Path) -> None:
    shutil.copytree(paths.TRAINED, paths.MODEL, copy_function=shutil.copyfile, dirs_exist_ok=True)
    if params.epochs is None:
        params = params.model_copy(update={"epochs": read_json(paths.REINFORCE_EPOCHS)})
    if not params.epochs:
        return

    # Imported lazily, so that copying the model does not import torch.
    from guidecap.compute.device import find_device, find_dtype, format_precision
    from guidecap.decoders.trained import TrainedModel
    from guidecap.training.checkpoints import open_checkpoints
    from guidecap.training.self_critical import SelfCriticalTrainer
    from guidecap.training.trainer import load_corpus

    retain_freed_memory()
    device = find_device()
    model = TrainedModel.load(paths.TRAINED, device)
    trainer = SelfCriticalTrainer(model, load_corpus(device), params, find_dtype(precision, device))
    with open_checkpoints(checkpoint_directory, device) as get_checkpoint:
        histories = [
            trainer.fit_member(member_index, seed, get_checkpoint(member_index))
            for member_index in range(len(model.members))
        ]
    best_rows = [max(history, key=itemgetter("val_cider")) for history in histories]
    log_message(f"reinforce: keeping epoch {', '.join(str(row['epoch']) for row in best_rows)}.")
    model.save(paths.MODEL)
    write_csv(paths.MODEL / "reinforce.csv", histories[0])  # the first member's, as in `train`
    summary = read_json(paths.MODEL / "train.json") | {"reinforce": best_rows[0]}
    summary["hardware"]["reinforce"] = format_precision(device, trainer.dtype)
    write_json(paths.MODEL / "train.json", summary)
