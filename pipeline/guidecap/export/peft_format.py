"""The `peft` format: a LoRA adapter for `PeftModel.from_pretrained`."""

from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from guidecap.export.processor_files import write_processor_files
from guidecap.export.smolvlm_tile import compute_position_table, resolve_tile
from guidecap.export.source import ExportSource
from guidecap.export.stock_model import get_adapter_weights, load_stock_model, save_model
from guidecap.pretrained.checkpoint_files import list_file_names, select_metadata_files, select_weight_files
from guidecap.pretrained.hub import BUNDLED_CHECKPOINT_DIRECTORY, TINY_RANDOM
from guidecap.pretrained.layers import LORA_SCALE
from guidecap.pretrained.smolvlm import VISION_MODEL


def write_peft(directory: Path, source: ExportSource) -> None:
    from peft import LoraConfig

    base = _write_base(directory, source)
    adapter_weights = get_adapter_weights(source)
    replaced_weights = _compute_replaced_weights(source)
    rank = len(next(iter(adapter_weights.values()))[0])
    config = LoraConfig(
        r=rank,
        lora_alpha=LORA_SCALE * rank,
        target_modules=list(adapter_weights),
        modules_to_save=list(replaced_weights) or None,
        base_model_name_or_path=base["name"],
        revision=base["revision"],
        inference_mode=True,
    )
    config.save_pretrained(str(directory))
    tensors = {
        f"base_model.model.{name}.lora_{factor_name}.weight": factor.detach().contiguous()
        for name, factors in adapter_weights.items()
        for factor_name, factor in zip("AB", factors, strict=True)
    }
    tensors |= {f"base_model.model.{name}.weight": weight for name, weight in replaced_weights.items()}
    (directory / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    write_processor_files(directory, source, {"base": base})


def _compute_replaced_weights(source: ExportSource) -> dict[str, Tensor]:
    """Return by module name the weights that the adapter replaces: the positions of a smaller tile."""
    if not source.is_smolvlm:
        return {}
    preprocessing, _ = resolve_tile(source)
    side, _ = preprocessing.size
    name = f"{VISION_MODEL}.embeddings"
    embeddings = load_stock_model(source).get_submodule(name)
    if side == embeddings.image_size:
        return {}
    return {f"{name}.position_embedding": compute_position_table(embeddings, side)}


def _write_base(directory: Path, source: ExportSource) -> dict[str, Any]:
    """Return where the script finds the base model. One that is not from the hub goes in `directory`."""
    checkpoint = source.checkpoint
    if checkpoint.name == TINY_RANDOM:
        save_model(load_stock_model(source), directory / BUNDLED_CHECKPOINT_DIRECTORY)
    elif checkpoint.local_directory:
        checkpoint.write_bundle(directory / BUNDLED_CHECKPOINT_DIRECTORY)
    else:
        checkpoint.download_metadata()
        file_names = list_file_names(checkpoint.download_weights())
        files = [*select_metadata_files(file_names), *select_weight_files(file_names)]
        return {"name": checkpoint.name, "revision": checkpoint.revision, "files": files}
    return {"name": BUNDLED_CHECKPOINT_DIRECTORY, "revision": None}
