"""Map a backbone's name to its repository on the model hub."""

import difflib

from guidecap.base.errors import Parameter, UserError, format_choices
from guidecap.images.params import VGG16
from guidecap.pretrained.hub import SIGLIP_MODELS


def find_repository(name: str) -> str:
    """Return the hub repository of a backbone. Only a timm model other than VGG-16 imports timm."""
    if name in SIGLIP_MODELS:
        return name
    return f"timm/{VGG16}" if name == VGG16 else _find_timm_repository(name)


def _find_timm_repository(name: str) -> str:
    import timm

    parameter = Parameter("features.backbone")
    timm_names = timm.list_pretrained()
    if name not in timm_names and not timm.is_model_pretrained(name):
        closest_names = format_choices(
            difflib.get_close_matches(name, [*timm_names, *SIGLIP_MODELS], cutoff=0)
        )
        raise UserError(
            t'{parameter}="{name}" is unknown',
            location="params.yaml",
            hint=f"Choose a pretrained timm model or a SigLIP. The closest names are {closest_names}.",
        )
    repository = timm.get_pretrained_cfg_value(name, "hf_hub_id")
    if not repository:
        raise UserError(
            t'{parameter}="{name}" has no weights on huggingface.co',
            location="params.yaml",
            hint="Choose a timm model that is hosted there.",
        )
    return repository
