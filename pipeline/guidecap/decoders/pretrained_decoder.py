"""The base class of the decoders that tune a vision-language checkpoint with LoRA (Hu et al., 2021)."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from pydantic import Field
from torch import Tensor, nn

from guidecap.decoders.inputs import Corpus, Sizes
from guidecap.decoders.interface import PretrainedParams
from guidecap.decoders.prompts import PromptedDecoder
from guidecap.decoders.requirements import Requirements
from guidecap.decoders.training_defaults import TrainingSettings, compute_fine_tuning_defaults
from guidecap.pretrained.hub import SIGLIP
from guidecap.pretrained.model_spec import ModelSpec

UNPOOLED_GRID_SIDE = 1 << 10  # more tokens than any vision encoder has along a side


class TuningParams(PretrainedParams):
    guide: Literal["none", "keywords", "retrieval", "embedding"]
    backbone: str | None = Field(default=None, min_length=1)  # None takes the mean of the image tokens
    rank: int = Field(ge=1, le=256)
    prompt: str = Field(max_length=2000)

    def get_encoder_options(self) -> dict[str, int]:
        """Return the `ModelSpec.options` of the checkpoint's vision encoder."""
        return {}


@runtime_checkable
class AdaptedLayer(Protocol):
    """A frozen linear layer that may have LoRA adapters."""

    def get_adapter_weights(self) -> dict[str, tuple[Tensor, Tensor]]: ...

    def merge_adapters(self) -> None: ...


class PretrainedDecoder[Cache](PromptedDecoder[Cache]):
    """Trains and stores only the adapters and the guide's prompt. Other weights come from the checkpoint."""

    family: ClassVar[str]  # a key of both `TOKENIZER_FAMILIES` and `ENCODER_FAMILIES`
    validation_chunk_size = 16

    def __init__(self, params: TuningParams, sizes: Sizes) -> None:
        super().__init__(params, sizes)
        self.register_state_dict_post_hook(_remove_frozen_weights)
        self.register_load_state_dict_post_hook(_ignore_missing_frozen_weights)

    @classmethod
    def declare_requirements(cls, params: TuningParams) -> Requirements:
        options = params.get_encoder_options()
        encoder_spec = ModelSpec(family=cls.family, reference=params.checkpoint, options=options)
        backbone_spec = ModelSpec(family="backbone", reference=params.backbone)
        return Requirements(
            checkpoint=params.checkpoint,
            tokenizer=ModelSpec(family=cls.family, reference=params.checkpoint),
            image_encoder=backbone_spec if params.backbone else encoder_spec,
            grid_encoder=encoder_spec if params.backbone else None,
            grid_side=UNPOOLED_GRID_SIDE,
            # A guide has a reranker of its own. SigLIP would slow a small decoder's search hundreds of times.
            reranker=SIGLIP if params.guide == "none" else None,
            min_epochs=0,
        )

    @classmethod
    def compute_training_defaults(cls, corpus: Corpus, batch_size: int | None) -> TrainingSettings:
        return compute_fine_tuning_defaults(corpus, batch_size)

    def get_adapter_weights(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return LoRA's (A, B) by the layer's name in the transformers model. Alpha is twice the rank.

        Call it before `fold_weights`, which removes the adapters.
        """
        layer_weights = (layer.get_adapter_weights() for layer in self._iterate_adapted_layers())
        return {name: factors for weights in layer_weights for name, factors in weights.items()}

    def fold_weights(self) -> None:
        for layer in self._iterate_adapted_layers():
            layer.merge_adapters()

    def _iterate_adapted_layers(self) -> Iterator[AdaptedLayer]:
        return (module for module in self.modules() if isinstance(module, AdaptedLayer))


def _is_stored_key(key: str) -> bool:
    return "lora_" in key or "guide_prompt." in key


def _ignore_missing_frozen_weights(_model: nn.Module, incompatible_keys: Any) -> None:
    """Do not report the frozen weights as missing, because they come from the checkpoint."""
    incompatible_keys.missing_keys[:] = filter(_is_stored_key, list(incompatible_keys.missing_keys))


def _remove_frozen_weights(
    _model: nn.Module, state_dict: dict[str, Any], prefix: str, _metadata: Any
) -> None:
    frozen_keys = [key for key in state_dict if key.startswith(prefix) and not _is_stored_key(key)]
    for key in frozen_keys:
        del state_dict[key]
