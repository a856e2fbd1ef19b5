"""Explicit backpropagation through time for the gLSTM.

Autograd would compute the recurrent weight's gradient at every step. Here that gradient, and the local
derivative of each gate, is one operation over all tokens.
"""

from typing import Any

import torch
from torch import Tensor

from guidecap.compute.kernels import compute_weight_gradient, linear


class FusedGlstm(torch.autograd.Function):
    """The time loop over a packed batch."""

    @staticmethod
    def forward(
        ctx: Any,
        batch_sizes: list[int],
        word_inputs: Tensor,
        recurrent_weight: Tensor,
        hidden: Tensor,
        cell: Tensor,
        guide_input: Tensor,
    ) -> Tensor:
        gate_width = 3 * cell.shape[1]
        step_tensors = []
        for batch_size, word_input in zip(batch_sizes, word_inputs.split(batch_sizes), strict=True):
            previous_hidden = hidden[:batch_size]
            previous_cell = cell[:batch_size]
            preactivations = linear(previous_hidden, recurrent_weight)
            preactivations.add_(word_input).add_(guide_input[:batch_size])
            gates = preactivations[:, :gate_width].sigmoid()
            candidate = preactivations[:, gate_width:].tanh()
            input_gate, forget_gate, output_gate = gates.chunk(3, dim=1)
            cell = torch.addcmul(forget_gate * previous_cell, input_gate, candidate)
            hidden = output_gate * cell
            step_tensors.append((hidden, cell, gates, candidate, previous_hidden, previous_cell))
        outputs, *saved_tensors = map(torch.cat, zip(*step_tensors, strict=True))
        ctx.batch_sizes = batch_sizes
        ctx.save_for_backward(recurrent_weight, *saved_tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        recurrent_weight, cell, gates, candidate, previous_hidden, previous_cell = ctx.saved_tensors
        input_gate, forget_gate, output_gate = gates.chunk(3, dim=1)
        # The local derivatives. The loop multiplies them, in place, by the cell's or the output's gradient.
        grad_preactivations = torch.cat(
            [
                torch.ops.aten.sigmoid_backward(candidate, input_gate),
                torch.ops.aten.sigmoid_backward(previous_cell, forget_gate),
                torch.ops.aten.sigmoid_backward(cell, output_gate),
                torch.ops.aten.tanh_backward(input_gate, candidate),
            ],
            dim=1,
        )
        caption_count = ctx.batch_sizes[0]
        grad_hidden = cell.new_zeros(caption_count, cell.shape[1])
        grad_cell = cell.new_zeros(caption_count, cell.shape[1])
        grad_guide_input = grad_preactivations.new_zeros(caption_count, grad_preactivations.shape[1])
        reversed_steps = [
            tensor.split(ctx.batch_sizes)[::-1]
            for tensor in (grad_outputs, grad_preactivations, forget_gate, output_gate)
        ]
        for grad_output, grad_step, step_forget_gate, step_output_gate in zip(*reversed_steps, strict=True):
            batch_size = len(grad_output)
            grad_step_hidden = grad_hidden[:batch_size] + grad_output
            grad_step_cell = grad_cell[:batch_size].addcmul_(grad_step_hidden, step_output_gate)
            grad_step.mul_(torch.cat([grad_step_cell, grad_step_cell, grad_step_hidden, grad_step_cell], 1))
            grad_step_cell.mul_(step_forget_gate)
            grad_hidden[:batch_size] = linear(grad_step, recurrent_weight.T)
            grad_guide_input[:batch_size].add_(grad_step)
        grad_recurrent_weight = compute_weight_gradient(grad_preactivations, previous_hidden)
        return None, grad_preactivations, grad_recurrent_weight, grad_hidden, grad_cell, grad_guide_input
