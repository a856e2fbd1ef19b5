"""What a decoder needs from the other stages. Its model class declares this, and `check` records it."""

from guidecap.base.schema import Params
from guidecap.pretrained.model_spec import ModelSpec


class Requirements(Params):
    """The defaults are those of a decoder that is trained from scratch on the backbone's features."""

    checkpoint: str | None = None  # initial weights, passed to the model's `__init__` as a third argument
    tokenizer: ModelSpec = ModelSpec(family="fitted")  # fitted as the `text` section specifies
    image_encoder: ModelSpec = ModelSpec(family="backbone")  # without a reference, `features.backbone`
    grid_encoder: ModelSpec | None = None  # if the grid does not come from `image_encoder`
    grid_side: int = 0  # the maximum number of tokens along a side of the grid that it reads; 0 for no grid
    reranker: str | None = None  # the value of `decode.rerank_model: auto`
    accepts_context: bool = False  # whether its prompt includes `dataset.context_columns`
    min_epochs: int = 1  # the lowest valid `train.epochs`
    reinforce_epochs: int = 0  # the value of `reinforce.epochs: null`
