"""A captioner for a project that has none yet: its pretrained decoder, with adapters that change nothing."""

from dataclasses import replace

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.captioner.bundle import Bundle
from guidecap.captioner.probe import create_probe_image
from guidecap.compute.device import find_device
from guidecap.config.schema import Config, validate_decoders
from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Sizes
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.params import DecodeParams
from guidecap.images.encoders import resolve_encoder
from guidecap.images.extraction import configure_backbone
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.model_spec import ModelSpec
from guidecap.runner.model_lock import pin_models, select_models
from guidecap.semantic.guides import NoGuide
from guidecap.text.corpus import Vocabulary
from guidecap.text.tokenizers import TOKENIZER_FAMILIES

# No captions exist to give a length distribution, so hypotheses are compared by their mean log-probability.
DECODE_PARAMS = DecodeParams(
    beam=4, length_norm="polynomial", power=1, rerank=0, max_length=60, constrain=True
)


def build_untuned_bundle(config: Config) -> tuple[Bundle, list[FeatureOrigin]]:
    """Return the captioner, and the origin of its `backbone` and of any `grid_backbone`.

    It uses the revisions in models.lock, and adds missing ones, so that `dvc repro` reuses its embeddings.
    """
    decoder_name = _select_pretrained_decoder(config)
    block = config.decoders[decoder_name] | {"guide": NoGuide.kind}
    architecture = Architecture.resolve_block(block, paths.DECODERS, section=f"decoders.{decoder_name}")
    requirements = architecture.requirements
    specs = pin_models(paths.MODEL_LOCK, select_models(requirements, config.features, DECODE_PARAMS))
    encoder_specs = [specs[paths.IMAGE_ENCODER_SPEC]]
    if requirements.grid_encoder:
        encoder_specs.append(specs[paths.GRID_ENCODER_SPEC])

    device = find_device()
    origins = []
    backbones = []
    for spec in encoder_specs:
        encoder = resolve_encoder(spec, str(spec.pinned_reference))
        grid_side = requirements.grid_side if spec is encoder_specs[-1] else 0
        origin, create_backbone = configure_backbone(encoder, config.features, device, grid_side)
        origins.append(origin)
        backbones.append(create_backbone(probe_image=create_probe_image()))  # its embedding gives the sizes

    vocabulary = _build_vocabulary(specs[paths.TOKENIZER_SPEC], config)
    grid = backbones[-1].probe_embedding.grid
    grid_shape = () if grid is None else grid.shape
    sizes = Sizes(len(vocabulary.tokens), len(backbones[0].probe_embedding.features), 0, *grid_shape)
    checkpoint = Checkpoint.resolve_reference(str(specs[paths.CHECKPOINT_SPEC].pinned_reference))
    architecture = architecture.attach_checkpoint(checkpoint)
    decoder = architecture.build_decoder(sizes).to(device).float()  # LoRA's B matrices start at zero
    model = TrainedModel(decoder_name, architecture, sizes, vocabulary, [decoder]).fold_weights()
    grid_backbone = backbones[1] if requirements.grid_encoder else None
    return Bundle(backbones[0], NoGuide(), model, DECODE_PARAMS, grid_backbone=grid_backbone), origins


def _select_pretrained_decoder(config: Config) -> str:
    """Return the project's decoder if it is pretrained, or else the first block that is."""
    requirements = validate_decoders(config.decoders)
    for name in config.decoder, *config.decoders:
        if requirements[name].checkpoint:
            return name
    raise UserError(
        "The project has no captioner, and params.yaml has no pretrained decoder", hint="Run `dvc repro`."
    )


def _build_vocabulary(spec: ModelSpec, config: Config) -> Vocabulary:
    """A pretrained tokenizer's tokens do not depend on the sample, and `DECODE_PARAMS` ignores its length."""
    sample_captions = ["An image."]
    tokenizer = TOKENIZER_FAMILIES[spec.family](spec, config.text, sample_captions)
    vocabulary, _ = tokenizer.fit_vocabulary(tokenizer.tokenize_captions(sample_captions), [0])
    return replace(vocabulary, trigger_ids=[])
