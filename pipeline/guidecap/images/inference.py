"""Create a backbone that embeds new images as the `features` stage embedded the dataset."""

from PIL import Image

from guidecap.compute.device import find_device, find_dtype
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import ImageEncoder
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.images.networks import Preprocessing


def create_inference_backbone(
    origin: FeatureOrigin,
    encoder: ImageEncoder,
    preprocessing: Preprocessing | None = None,
    probe_image: Image.Image | None = None,
    grid_side: int = 0,
) -> Backbone:
    """Return a backbone in `origin.precision`, or in float32 if this machine does not support bfloat16."""
    device = find_device()
    dtype = find_dtype("auto" if origin.precision == "bfloat16" else "float32", device)
    return Backbone(
        encoder, device, dtype, origin.pyramid, origin.flip, preprocessing, probe_image, grid_side
    )
