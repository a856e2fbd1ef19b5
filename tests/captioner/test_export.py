"""An exported captioner reproduces the pipeline's captions, and loading rejects a modified one."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from guidecap.api.captioner import Captioner
from guidecap.base.errors import UserError
from guidecap.base.files import read_json, write_json
from guidecap.captioner import bundle
from guidecap.captioner.bundle import write_bundle
from guidecap.captioner.manifest import FORMAT_VERSION
from guidecap.decoders.models import glstm
from guidecap.images.hdf5 import read_origin
from guidecap.images.networks import Preprocessing
from guidecap.semantic import guides
from tests.defaults import RECURRENT_DECODERS


@pytest.fixture
def captioner_directory(trained_project, tmp_path):
    return shutil.copytree(trained_project / "data/captioner", tmp_path / "captioner")


def assert_captions_match_decode_stage(project, captioner_directory):
    records = read_json(project / "data/out/captions/val.json")
    records += read_json(project / "data/out/captions/test.json")
    image_paths = (project / "photos" / record["image_id"] for record in records)
    captions = Captioner.load(captioner_directory).caption(image_paths)
    assert captions == [record["caption"] for record in records]
    assert len(set(captions)) > 1


def test_copied_captioner_matches_decode_stage(trained_project, captioner_directory):
    assert_captions_match_decode_stage(trained_project, captioner_directory)
    assert {path.suffix for path in captioner_directory.iterdir()} == {".json", ".safetensors"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        *({"decoder": name} for name in RECURRENT_DECODERS if name not in ("ret-glstm", "gated-rnn")),
        # With 16 hidden units, all ReLUs would become inactive.
        {"decoder": "gated-rnn", "decoders.gated-rnn.hidden": 64, "train.lr": 0.005},
        {"features.pyramid": True, "features.flip": True, "train.members": 2, "reinforce.epochs": 2},
    ],
    ids=str,
)
def test_other_model_configurations_match_decode_stage(project, overrides):
    project.set_params(overrides | {"train.epochs": 15})
    project.run_dvc("repro", "decode", "export")
    assert_captions_match_decode_stage(project, project / "data/captioner")


@pytest.mark.slow
def test_bundled_backbone_needs_no_download(project, monkeypatch):
    project.set_params(
        {"features.backbone": "resnet18.a1_in1k", "export.bundle_backbone": True, "train.epochs": 15}
    )
    project.run_dvc("repro", "decode", "export")
    monkeypatch.delattr("guidecap.images.encoders.download_file")
    assert_captions_match_decode_stage(project, project / "data/captioner")


def test_load_rejects_any_corrupt_or_missing_file(captioner_directory):
    for path in list(captioner_directory.iterdir()):
        original_content = path.read_bytes()
        path.write_bytes(original_content[:-3])
        with pytest.raises(UserError, match=f"{path.name} is .*corrupt"):
            Captioner.load(captioner_directory)
        path.unlink()
        with pytest.raises(UserError, match=path.name):
            Captioner.load(captioner_directory)
        path.write_bytes(original_content)


def test_load_rejects_newer_format(captioner_directory):
    write_json(captioner_directory / "captioner.json", {"format": FORMAT_VERSION + 1})
    with pytest.raises(UserError, match="Upgrade guidecap"):
        Captioner.load(captioner_directory)


@pytest.mark.parametrize("component", ["decoder", "guide", "backbone"])
def test_load_rejects_code_whose_probe_output_changed(captioner_directory, monkeypatch, component, tmp_path):
    monkeypatch.setenv("GUIDECAP_CACHE", str(tmp_path / "cache"))
    apply_cell = glstm._apply_cell
    sum_tfidf_rows = guides.sum_tfidf_rows
    resize_image = Preprocessing.resize_image
    patches = {
        "decoder": (glstm, "_apply_cell", lambda preactivations, cell: apply_cell(2 * preactivations, cell)),
        "guide": (guides, "sum_tfidf_rows", lambda tfidf, indices: sum_tfidf_rows(-tfidf, indices)),
        "backbone": (
            Preprocessing,
            "resize_image",
            lambda self, image: resize_image(self, image)[:, :, ::-1],
        ),
    }
    monkeypatch.setattr(*patches[component])
    for _ in range(2):  # a failure is not cached
        with pytest.raises(UserError, match=f"this code's {component}"):
            Captioner.load(captioner_directory)


def test_probe_reruns_only_after_a_change_of_source_or_library(captioner_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("GUIDECAP_CACHE", str(tmp_path / "cache"))
    source_file = tmp_path / "package/module.py"
    source_file.parent.mkdir()
    source_file.write_text("x = 1")
    monkeypatch.setattr("guidecap.base.paths.PACKAGE", source_file.parent)
    verify_probe = Mock(wraps=bundle._verify_probe)
    monkeypatch.setattr(bundle, "_verify_probe", verify_probe)

    def count_probes_after_two_loads():
        for _ in range(2):
            Captioner.load(captioner_directory)
        return verify_probe.call_count

    assert count_probes_after_two_loads() == 1
    source_file.write_text("x = 2")
    assert count_probes_after_two_loads() == 2
    monkeypatch.setattr("guidecap.captioner.probe_cache.version", lambda _: "99")
    assert count_probes_after_two_loads() == 3


def test_probe_is_independent_of_machine_precision(trained_project, tmp_path, monkeypatch):
    captioner = Captioner.load(trained_project / "data/captioner", allow_stale=True)
    origin = replace(read_origin(trained_project / "data/out/features.h5"), precision="bfloat16")
    for dtype in torch.bfloat16, torch.float32:
        monkeypatch.setattr("guidecap.images.inference.find_dtype", lambda *_, dtype=dtype: dtype)
        output_directory = tmp_path / str(dtype)
        write_bundle(
            output_directory, captioner.model, captioner.guide, origin, captioner.decode_params, False
        )
    assert len({path.read_bytes() for path in tmp_path.glob("*/probe.safetensors")}) == 1


def test_export_stage_fails_if_its_output_does_not_load(project):
    patch = "\nProbe.find_mismatched_component = lambda *_: 'guide'\n"
    project.append_text("pipeline/guidecap/captioner/probe.py", patch)
    output = project.run_dvc("repro", "export", expect_success=False)
    assert "guide does not compute what it did" in output
