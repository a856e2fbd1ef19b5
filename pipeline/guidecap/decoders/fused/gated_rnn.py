"""Explicit backpropagation through time for the gated RNN: each weight's gradient is one matrix product."""

from typing import Any

import torch
from torch import Tensor

from guidecap.compute.kernels import compute_weight_gradient, linear


class FusedGatedRnn(torch.autograd.Function):
    """The time loop over a packed batch. `parameters` alternates the weights and biases of the layers."""

    @staticmethod
    def forward(
        ctx: Any,
        batch_sizes: list[int],
        word_inputs: Tensor,
        hidden: Tensor,
        image: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        weights = parameters[::2]
        biases = parameters[1::2]
        step_tensors = []
        for batch_size, word_input in zip(batch_sizes, word_inputs.split(batch_sizes), strict=True):
            previous_hidden = hidden[:batch_size]
            recurrent_input, gate_logits = linear(previous_hidden, weights[0], biases[0]).chunk(2, dim=1)
            gate = gate_logits.sigmoid()
            layer_outputs = [(word_input + recurrent_input).add_(gate * image[:batch_size]).relu_()]
            for weight, bias in zip(weights[1:], biases[1:], strict=True):
                layer_outputs.append(linear(layer_outputs[-1], weight, bias).relu_())
            step_tensors.append((gate, previous_hidden, *layer_outputs))
            hidden = layer_outputs[-1]
        gates, *activations = map(torch.cat, zip(*step_tensors, strict=True))
        ctx.batch_sizes = batch_sizes
        ctx.depth = len(weights)
        ctx.save_for_backward(image, gates, *weights, *activations)
        return activations[-1]

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        image, gates, *layer_tensors = ctx.saved_tensors
        weights = layer_tensors[: ctx.depth]
        activations = layer_tensors[ctx.depth :]  # the input of each layer, then the output of the last one
        grad_hidden = torch.zeros_like(image)
        grad_image = torch.zeros_like(image)
        step_gradients = []
        reversed_steps = [
            tensor.split(ctx.batch_sizes)[::-1] for tensor in (grad_outputs, gates, *activations[1:])
        ]
        for grad_output, gate, *layer_outputs in zip(*reversed_steps, strict=True):
            batch_size = len(grad_output)
            grad_activation = grad_hidden[:batch_size] + grad_output
            layer_gradients = []
            for layer_index in reversed(range(ctx.depth)):
                grad_preactivation = torch.ops.aten.threshold_backward(  # the derivative of the ReLU
                    grad_activation, layer_outputs[layer_index], 0
                )
                if layer_index == 0:
                    grad_image[:batch_size].addcmul_(grad_preactivation, gate)
                    grad_gate = torch.ops.aten.sigmoid_backward(grad_preactivation * image[:batch_size], gate)
                    grad_preactivation = torch.cat([grad_preactivation, grad_gate], dim=1)
                grad_activation = linear(grad_preactivation, weights[layer_index].T)
                layer_gradients.append(grad_preactivation)
            grad_hidden[:batch_size] = grad_activation
            step_gradients.append(layer_gradients[::-1])

        grad_preactivations = [torch.cat(gradients) for gradients in zip(*step_gradients[::-1], strict=True)]
        grad_parameters = []
        for grad_preactivation, layer_input in zip(grad_preactivations, activations[:-1], strict=True):
            grad_parameters.append(compute_weight_gradient(grad_preactivation, layer_input))
            grad_parameters.append(grad_preactivation.sum(0))
        grad_word_inputs = grad_preactivations[0][:, : image.shape[1]]
        return None, grad_word_inputs, grad_hidden, grad_image, *grad_parameters
