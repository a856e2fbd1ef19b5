"""What `load_frozen_model` accepts: memory, remote code, weight formats and architectures."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from guidecap.base.errors import UserError
from guidecap.base.files import read_json, write_json
from guidecap.pretrained import auto_model, memory
from guidecap.pretrained.auto_model import load_frozen_model
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.remote_code import TRUST_VARIABLE
from tests.pretrained.tiny_checkpoints import save_checkpoint

CUSTOM_CODE = """
from pathlib import Path

from transformers import LlavaConfig, LlavaForConditionalGeneration

Path({marker!r}).touch()


class CustomConfig(LlavaConfig):
    model_type = "custom_llava"


class CustomModel(LlavaForConditionalGeneration):
    config: CustomConfig
"""


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    return save_checkpoint("llava", tmp_path_factory.mktemp("llava"))


@pytest.fixture
def directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "checkpoint")


def update_config(directory, **values):
    write_json(directory / "config.json", read_json(directory / "config.json") | values)


def load_directory(directory):
    return load_frozen_model(Checkpoint.resolve_reference(str(directory)))


@pytest.fixture
def marker_file(directory, tmp_path, monkeypatch):
    """Give the checkpoint custom code, which creates this file when it runs."""
    monkeypatch.delenv(TRUST_VARIABLE, raising=False)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    state_dict = load_directory(
        directory
    ).state_dict()  # transformers renames stored keys only for its classes
    save_file({name: weight.clone() for name, weight in state_dict.items()}, directory / "model.safetensors")
    (directory / "custom.py").write_text(CUSTOM_CODE.format(marker=str(tmp_path / "marker")))
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForImageTextToText": "custom.CustomModel"}
    update_config(directory, model_type="custom_llava", auto_map=auto_map, trust_remote_code=True)
    return tmp_path / "marker"


def grant_trust(directory, monkeypatch):
    """Follow the hint of the error."""
    with pytest.raises(UserError, match="runs its own Python code") as error_info:
        load_directory(directory)
    monkeypatch.setenv(TRUST_VARIABLE, re.search(rf"{TRUST_VARIABLE}=(\w+)", error_info.value.hint)[1])


def test_custom_code_runs_only_after_the_user_trusts_it(directory, marker_file, monkeypatch):
    grant_trust(directory, monkeypatch)
    assert not marker_file.exists()
    assert type(load_directory(directory)).__name__ == "CustomModel"
    assert marker_file.exists()


def test_trust_does_not_extend_to_edited_or_external_code(directory, marker_file, monkeypatch):
    grant_trust(directory, monkeypatch)
    (directory / "helpers.py").write_text("")
    with pytest.raises(UserError, match="runs its own Python code"):
        load_directory(directory)
    (directory / "helpers.py").unlink()
    update_config(directory, auto_map={"AutoConfig": "owner/name--custom.CustomConfig"})
    with pytest.raises(UserError, match="not among its own files"):
        load_directory(directory)
    assert not marker_file.exists()


def test_built_in_architecture_ignores_untrusted_code(directory, marker_file):
    update_config(directory, model_type="llava")
    assert type(load_directory(directory)).__name__ == "LlavaForConditionalGeneration"
    assert not marker_file.exists()


# The defaults of the configuration are LLaVA-1.5-7B's, which has 7.06 billion parameters.
@pytest.mark.parametrize(("dtype", "expected_size"), [("float32", "29.3"), ("bfloat16", "15.7")])
def test_model_too_large_is_rejected_before_its_weights_are_fetched(
    dtype, expected_size, tmp_path, monkeypatch
):
    write_json(tmp_path / "config.json", {"model_type": "llava", "dtype": dtype})
    for module in memory, auto_model:
        monkeypatch.setattr(module, "get_memory_limit", lambda: 8e9)
    monkeypatch.setattr(Checkpoint, "download_weights", lambda _: pytest.fail("The weights were fetched"))
    with pytest.raises(
        UserError, match=f"owner/name: this model needs at least {expected_size} GB.* has 8.0 GB"
    ):
        load_frozen_model(Checkpoint("owner/name", "main", tmp_path))


def test_container_limit_bounds_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_LIMIT_FILE", tmp_path / "memory.max")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.get_memory_limit() == 1000
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.get_memory_limit() > 10**9


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"model_type": "bert"}, "AutoModelForImageTextToText cannot build this bert model"),
        ({"model_type": "nonexistent"}, "transformers cannot load its configuration"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantized"),
    ],
)
def test_unsupported_checkpoint_is_rejected(values, expected_message, directory):
    update_config(directory, **values)
    with pytest.raises(UserError, match=expected_message):
        load_directory(directory)


def test_missing_weight_is_rejected(directory):
    weights = load_file(directory / "model.safetensors")
    kept_weights = {name: weight.clone() for name, weight in weights.items() if "linear_1.weight" not in name}
    save_file(kept_weights, directory / "model.safetensors")
    with pytest.raises(UserError, match=r"Missing weights: model\.multi_modal_projector\.linear_1\.weight"):
        load_directory(directory)


def test_pytorch_weights_load_when_there_are_no_safetensors(directory, original_directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    torch.testing.assert_close(
        load_directory(directory).state_dict(), load_directory(original_directory).state_dict()
    )
