"""Hub requests and models.lock, against a mock HTTP transport and an empty cache."""

import hashlib
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.decoders.architecture import Architecture
from guidecap.images.encoders import BackboneEncoder
from guidecap.pretrained.hub import PINNED_COMMITS, SIGLIP, SIGLIP2, SMOLVLM, Checkpoint
from guidecap.runner import model_lock
from tests.decoders import factories
from tests.defaults import load_config

OLD_COMMIT = "1" * 40
NEW_COMMIT = "b" * 40
SHARDED_FILES = [
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    state = SimpleNamespace(commit=OLD_COMMIT, files=[], failure=None, requests=[])

    def handle_request(request):
        path = request.url.path
        state.requests.append(path)
        if isinstance(state.failure, Exception):
            raise state.failure
        if state.failure:
            status_code, error_code = state.failure
            return httpx2.Response(status_code, headers={"X-Error-Code": error_code})
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": 2, "oid": "0"} for name in state.files]
            return httpx2.Response(200, json=entries)
        if path.startswith("/api/"):
            return httpx2.Response(200, json={"id": "owner/name", "sha": state.commit})
        commit = path.split("/")[4]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(path.encode()).hexdigest()}
        return httpx2.Response(200, headers=headers, content=b"{}")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(handle_request)))
    yield state
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    "make_request",
    [
        lambda: Checkpoint.resolve_reference("owner/name@v2"),
        lambda: Checkpoint("owner/name", OLD_COMMIT).fetch_file("config.json"),
        lambda: Checkpoint("owner/name", OLD_COMMIT).download_weights(),
    ],
    ids=["revision", "file", "snapshot"],
)
@pytest.mark.parametrize(
    ("failure", "expected_message"),
    [
        ((403, "GatedRepo"), "is gated.*hf auth login"),
        ((404, "RepoNotFound"), "does not exist, or is private. Correct the name"),
        ((404, "RevisionNotFound"), r'revision "(v2|1+)" does not exist'),
        ((403, ""), "HTTP 403 Forbidden"),
        ((503, ""), "HTTP 503 Service Unavailable. Run this again later"),
        (httpx2.ConnectError("Name or service not known"), "Name or service not known. Check the network"),
        (huggingface_hub.errors.OfflineModeIsEnabled("offline"), "Unset HF_HUB_OFFLINE"),
    ],
    ids=["gated", "name", "revision", "forbidden", "unavailable", "network", "offline"],
)
def test_hub_error_states_its_cause_and_fix(make_request, failure, expected_message, hub):
    hub.failure = failure
    with pytest.raises(UserError, match=f"huggingface.co/owner/name: .*{expected_message}"):
        make_request()


def test_missing_file_is_named_in_error(hub):
    hub.failure = 404, "EntryNotFound"
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        BackboneEncoder.resolve(SIGLIP)


def test_partially_cached_model_does_not_hide_the_cause(hub):
    checkpoint = Checkpoint("owner/name", OLD_COMMIT)
    checkpoint.fetch_file("config.json")
    hub.failure = 403, "GatedRepo"
    with pytest.raises(UserError, match="is gated"):
        checkpoint.download_weights()


@pytest.mark.parametrize("weight_files", [["model.safetensors"], SHARDED_FILES], ids=["single", "sharded"])
def test_only_required_files_are_downloaded_and_only_once(weight_files, hub, tmp_path):
    required_files = ["config.json", *weight_files, "tokenizer.json"]
    hub.files = [*required_files, "onnx/model.onnx", "onnx/model.safetensors", "pytorch_model.bin"]
    checkpoint = Checkpoint("owner/name", OLD_COMMIT)
    checkpoint.write_bundle(tmp_path / "bundle")
    assert sorted(file.name for file in (tmp_path / "bundle").iterdir()) == required_files
    assert not [path for path in hub.requests if "onnx" in path or path.endswith(".bin")]

    hub.requests.clear()
    checkpoint.write_bundle(tmp_path / "second_bundle")
    assert not hub.requests


def pin_models(lock_file, overrides, checkpoint=None):
    config = load_config(overrides)
    block = config.decoders["smolvlm"] | {"checkpoint": checkpoint} if checkpoint else config.decoders["lstm"]
    requirements = Architecture.resolve_block(block, factories.CUSTOM_DECODER_DIRECTORY).requirements
    specs = model_lock.select_models(requirements, config.features, config.decode)
    return {file: spec.pinned_reference for file, spec in model_lock.pin_models(lock_file, specs).items()}


@pytest.mark.parametrize(
    ("spec_file", "model_name", "overrides", "checkpoint"),
    [
        (paths.IMAGE_ENCODER_SPEC, "resnet18.a1_in1k", {"features.backbone": "resnet18.a1_in1k"}, None),
        (
            paths.IMAGE_ENCODER_SPEC,
            "vgg16.tv_in1k",
            {"features.backbone": "vgg16.tv_in1k@v2", "features.pyramid": True},
            None,
        ),
        (paths.RERANKER_SPEC, SIGLIP, {"decode.rerank_model": f"{SIGLIP}@main"}, None),
        (paths.CHECKPOINT_SPEC, "owner/name", {}, "owner/name"),
    ],
)
def test_branch_resolves_to_its_locked_commit(spec_file, model_name, overrides, checkpoint, hub, tmp_path):
    lock_file = tmp_path / "models.lock"
    assert pin_models(lock_file, overrides, checkpoint)[spec_file] == f"{model_name}@{OLD_COMMIT}"

    hub.commit = NEW_COMMIT
    hub.requests.clear()
    pin_models(lock_file, {})  # switching to another model keeps the entry
    assert pin_models(lock_file, overrides, checkpoint)[spec_file] == f"{model_name}@{OLD_COMMIT}"
    assert not hub.requests

    lock_file.write_text("")
    assert pin_models(lock_file, overrides, checkpoint)[spec_file] == f"{model_name}@{NEW_COMMIT}"


def test_default_and_unused_models_need_no_request(hub, tmp_path):
    assert pin_models(tmp_path / "models.lock", {"features.backbone": "resnet18.a1_in1k"}, SMOLVLM) == {
        paths.CHECKPOINT_SPEC: f"{SMOLVLM}@{PINNED_COMMITS[SMOLVLM]}",
        paths.TOKENIZER_SPEC: f"{SMOLVLM}@{PINNED_COMMITS[SMOLVLM]}",
        paths.IMAGE_ENCODER_SPEC: f"{SIGLIP2}@{PINNED_COMMITS[SIGLIP2]}",
        paths.GRID_ENCODER_SPEC: f"{SMOLVLM}@{PINNED_COMMITS[SMOLVLM]}",
        paths.RERANKER_SPEC: None,
    }
    assert not hub.requests


@pytest.mark.parametrize("content", ["name@main: v2", "- name", "name@main: [", "<<<<<<< HEAD\na: b"])
def test_invalid_lock_is_reported_and_not_overwritten(content, tmp_path):
    lock_file = tmp_path / "models.lock"
    lock_file.write_text(content)
    with pytest.raises(UserError, match=r"^models\.lock"):
        pin_models(lock_file, {})
    assert lock_file.read_text() == content


@pytest.mark.parametrize(
    ("parameter", "value", "expected_message"),
    [
        ("features.backbone", "resnet18@", "invalid revision"),
        ("decode.rerank_model", f"{SIGLIP}@a b", "invalid revision"),
        ("decode.rerank_model", "auto@main", "is unknown. Choose null, auto"),
    ],
)
def test_invalid_reference_is_rejected(parameter, value, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_config({parameter: value})
