"""The components of a captioner, and the self-contained directory that stores them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from guidecap.base.errors import UserError
from guidecap.base.files import hash_file
from guidecap.captioner.manifest import CALIBRATION_FILE, FORMAT_VERSION, RERANKER_DIRECTORY, Manifest
from guidecap.captioner.outliers import OUTLIER_FILE, OutlierDetector
from guidecap.captioner.probe import Probe, create_probe_image
from guidecap.captioner.probe_cache import create_marker_file, get_marker_file
from guidecap.captioner.trust import is_trusted_code
from guidecap.compute.device import find_device
from guidecap.decoders.trained import CUSTOM_DECODER_FILE, TrainedModel
from guidecap.generation.params import DecodeParams
from guidecap.generation.siglip_reranker import SiglipReranker
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import BackboneEncoder, ImageEncoder, resolve_encoder
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.images.inference import create_inference_backbone
from guidecap.images.networks import Preprocessing
from guidecap.pretrained.hub import WEIGHTS_FILE, Checkpoint
from guidecap.scoring.confidence import Calibration
from guidecap.semantic.guides import Guide, load_guide


@dataclass(frozen=True, repr=False)
class Bundle:
    backbone: Backbone
    guide: Guide
    model: TrainedModel
    decode_params: DecodeParams
    reranker: tuple[Backbone, SiglipReranker] | None = None  # the image and text sides of decode.rerank_model
    calibration: Calibration | None = None
    outlier_detector: OutlierDetector | None = None
    grid_backbone: Backbone | None = None  # if the grid does not come from `backbone`

    @classmethod
    def load_directory(cls, directory: Path, trust_code: bool) -> Self:
        """Load an exported captioner, and verify its files and its probe."""
        manifest = Manifest.load(directory)
        trust_code = trust_code or is_trusted_code(directory / CUSTOM_DECODER_FILE)
        device = find_device()
        model = TrainedModel.load(directory, device, trust_code).fold_weights()
        marker_file = get_marker_file(manifest, device)
        # A custom decoder may import code that the marker does not cover.
        should_probe = bool(model.architecture.source) or not marker_file.exists()
        bundle_directory = directory if manifest.get_bundled_weight_hashes() else None
        encoders = _resolve_encoders(model, manifest.features, manifest.grid, bundle_directory)
        backbones = _create_backbones(model, encoders, manifest.preprocessing, should_probe)
        backbone, *grid_backbones = backbones
        guide = load_guide(directory)
        if should_probe:
            _verify_probe(directory, manifest, backbones, guide, model)
            create_marker_file(marker_file)

        reranker = _load_reranker(manifest, backbone, directory / RERANKER_DIRECTORY)
        has_calibration = CALIBRATION_FILE in manifest.sha256
        calibration = Calibration.load(directory / CALIBRATION_FILE) if has_calibration else None
        outlier_detector = OutlierDetector.load(directory) if OUTLIER_FILE in manifest.sha256 else None
        return cls(
            backbone, guide, model, manifest.decode, reranker, calibration, outlier_detector, *grid_backbones
        )


def write_bundle(
    output_directory: Path,
    model: TrainedModel,
    guide: Guide,
    feature_origin: FeatureOrigin,
    decode_params: DecodeParams,
    bundle_backbone: bool,
    reranker_origin: FeatureOrigin | None = None,
    grid_origin: FeatureOrigin | None = None,
) -> None:
    """Write a captioner. Its manifest also covers the files that are already in `output_directory`."""
    encoders = _resolve_encoders(model, feature_origin, grid_origin)
    backbones = _create_backbones(model, encoders)
    model.save(output_directory)
    guide.save(output_directory)
    Probe.compute_outputs(backbones, guide, model).save(output_directory)
    if bundle_backbone:
        for _, encoder in encoders:
            encoder.bundle_weights(output_directory)
        if reranker_origin:
            checkpoint = Checkpoint(reranker_origin.backbone, reranker_origin.revision)
            checkpoint.write_bundle(output_directory / RERANKER_DIRECTORY)
    files = sorted(path for path in output_directory.rglob("*") if path.is_file())
    manifest = Manifest(
        format=FORMAT_VERSION,
        features=feature_origin,
        preprocessing=backbones[0].preprocessing,
        decode=decode_params,
        grid=grid_origin,
        reranker=reranker_origin,
        sha256={file.relative_to(output_directory).as_posix(): hash_file(file) for file in files},
    )
    manifest.save(output_directory)


def _verify_probe(
    directory: Path, manifest: Manifest, backbones: list[Backbone], guide: Guide, model: TrainedModel
) -> None:
    expected_probe = Probe.load(directory)
    actual_probe = Probe.compute_outputs(backbones, guide, model, expected_probe)
    is_bfloat16_probe = manifest.format < 3 and manifest.features.precision == "bfloat16"
    if component := actual_probe.find_mismatched_component(expected_probe, is_bfloat16_probe):
        raise UserError(
            f"this code's {component} does not compute what it did on export",
            location=directory,
            hint="Export the captioner again, or load it with the guidecap that exported it.",
        )


def _resolve_encoders(
    model: TrainedModel,
    feature_origin: FeatureOrigin,
    grid_origin: FeatureOrigin | None,
    captioner_directory: Path | None = None,
) -> list[tuple[FeatureOrigin, ImageEncoder]]:
    """Return the encoder of the features, followed by that of the grid if it is another one."""
    requirements = model.architecture.requirements
    sources = [(feature_origin, requirements.image_encoder), (grid_origin, requirements.grid_encoder)]
    return [
        (origin, resolve_encoder(spec, origin.reference, captioner_directory))
        for origin, spec in sources
        if origin and spec
    ]


def _create_backbones(
    model: TrainedModel,
    encoders: list[tuple[FeatureOrigin, ImageEncoder]],
    preprocessing: Preprocessing | None = None,
    should_probe: bool = True,
) -> list[Backbone]:
    """`preprocessing` applies to the first of `encoders`, and the last one computes the grid."""
    grid_side = model.architecture.requirements.grid_side
    return [
        create_inference_backbone(
            origin,
            encoder,
            preprocessing if index == 0 else None,
            create_probe_image() if should_probe else None,
            grid_side if index == len(encoders) - 1 else 0,
        )
        for index, (origin, encoder) in enumerate(encoders)
    ]


def _load_reranker(
    manifest: Manifest, backbone: Backbone, reranker_directory: Path
) -> tuple[Backbone, SiglipReranker] | None:
    origin = manifest.reranker
    if origin is None:
        return None
    checkpoint = Checkpoint.find_bundled(origin.backbone, origin.revision, reranker_directory)
    if origin != manifest.features:  # otherwise the decoder's backbone serves the reranker too
        encoder = BackboneEncoder(checkpoint.name, checkpoint.revision, checkpoint.fetch_file(WEIGHTS_FILE))
        backbone = create_inference_backbone(origin, encoder)
    return backbone, SiglipReranker(checkpoint, backbone.device)
