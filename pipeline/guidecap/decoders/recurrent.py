"""The base class of recurrent models: embeddings, the output layer, initialization and the time loop."""

from functools import cached_property

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.compute.kernels import Dropout, Linear
from guidecap.decoders.fused.verification import verify_fused_unroll
from guidecap.decoders.inputs import Batch, ImageInputs, Sizes
from guidecap.decoders.interface import Decoder, DecoderParams, Setup

type State = tuple[Tensor, ...]  # each has shape (rows, ...); the first is the input of the output layer


class RecurrentParams(DecoderParams):
    hidden: int = Field(ge=1, le=8192)
    init_range: PositiveFloat | None


class RecurrentDecoder(Decoder[State]):
    """A subclass implements `first_state` and `advance`, which both training and search call.

    Custom decoders and their stored weights depend on the attribute names of this class.
    """

    schema: type[RecurrentParams] = RecurrentParams
    feature_mean: Tensor
    feature_scale: Tensor
    guide_scale: Tensor

    def __init__(self, params: RecurrentParams, sizes: Sizes) -> None:
        super().__init__(params, sizes)
        self.is_guided_by_image = params.guide == "image"
        self.init_range = params.init_range
        self.guide_width = sizes.features if self.is_guided_by_image else sizes.guide
        self.embedding = nn.Embedding(sizes.words, params.hidden)
        self.image = Linear(sizes.features, params.hidden)
        self.output = Linear(params.hidden, sizes.words)
        self.word_input: nn.Module = nn.Identity()  # between `embedding` and `advance`, outside the time loop
        self.non_recurrent_dropout = Dropout(
            0.0
        )  # on the inputs and outputs of the recurrence, never inside it
        self.shared_masks = False  # one dropout mask per unique token of a batch, which is projected once
        self.register_buffer("feature_mean", torch.zeros(sizes.features))
        self.register_buffer("feature_scale", torch.ones(()))
        self.register_buffer("guide_scale", torch.ones(()))

    def first_state(self, image: Tensor, guide: Tensor) -> State:
        """Return the state before the start token. `image` is (rows, hidden), `guide` (rows, guide_width)."""
        raise NotImplementedError

    def advance(self, word: Tensor, state: State) -> State:
        """Return the state after one token. `word` is the output of `word_input` for that token."""
        raise NotImplementedError

    def initialise(self, setup: Setup) -> None:
        if init_range := setup.init_range or self.init_range:
            for module in self.modules():
                for name, weight in module.named_parameters(recurse=False):
                    if "bias" in name:
                        weight.zero_()
                    elif weight.dim() > 1 and "Norm" not in type(module).__name__:  # gains stay at 1
                        weight.uniform_(-init_range, init_range)
        self.output.bias.copy_(setup.compute_token_prior())
        self.guide_scale.fill_(setup.guide_scale)
        self.non_recurrent_dropout.p = setup.dropout
        self.shared_masks = setup.shared_masks
        feature_mean, feature_scale = setup.compute_feature_statistics()
        self.feature_mean.copy_(feature_mean)
        self.feature_scale.fill_(feature_scale)

    def start(self, images: ImageInputs) -> State:
        features = (images.features - self.feature_mean).mul_(self.feature_scale)
        guides = F.normalize(features if self.is_guided_by_image else images.guides).mul_(self.guide_scale)
        return self.first_state(self.non_recurrent_dropout(self.image(features)), guides)

    def step(self, tokens: Tensor, parents: Tensor, cache: State) -> tuple[Tensor, State]:
        unique_tokens, inverse_indices = tokens.unique(return_inverse=True)  # beams share most tokens
        word_inputs = self.word_input(self.embedding(unique_tokens)).index_select(0, inverse_indices)
        parent_state = tuple(tensor.index_select(0, parents) for tensor in cache)
        state = self.advance(word_inputs, parent_state)
        return self.output(state[0]), state

    def forward(self, images: ImageInputs, batch: Batch) -> Tensor:
        """Return the logits of `batch.targets`. Non-recurrent layers process all time steps at once."""
        features = images.features.index_select(0, batch.image)
        guides = images.guides.index_select(0, batch.image)
        state = self.start(ImageInputs(features, guides))
        tokens = batch.unique_tokens if self.shared_masks else batch.tokens
        word_inputs = self.word_input(self.non_recurrent_dropout(self.embedding(tokens)))
        if self.shared_masks:
            word_inputs = word_inputs.index_select(0, batch.inverse_indices)
        unroll = self.fused_unroll if self.is_fused_unroll_verified else self.unroll
        return self.output(self.non_recurrent_dropout(unroll(word_inputs, batch.batch_sizes, state)))

    def unroll(self, word_inputs: Tensor, batch_sizes: list[int], state: State) -> Tensor:
        """Return the outputs of `advance` over a packed batch, with shape (tokens, hidden)."""
        outputs = []
        for step_input in word_inputs.split(batch_sizes):
            if len(step_input) < len(state[0]):
                state = tuple(tensor[: len(step_input)] for tensor in state)
            state = self.advance(step_input, state)
            outputs.append(state[0])
        return torch.cat(outputs)

    fused_unroll = unroll  # a subclass may override it with a faster implementation

    @cached_property
    def is_fused_unroll_verified(self) -> bool:
        """Whether the subclass overrides `fused_unroll`, and its results match those of `unroll`."""
        return type(self).fused_unroll is not RecurrentDecoder.unroll and verify_fused_unroll(self)
