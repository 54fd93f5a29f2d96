"""A model chunk whose passes are timed kernels, and whose results show what it received."""

from typing import Any

import torch

from harness import device

from .schedule import Shape


def _timed_add(tensor: torch.Tensor, term: int, milliseconds: int) -> torch.Tensor:
    device.stall(milliseconds)
    return torch.add(tensor, term, out=torch.empty_like(tensor))


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, activation: torch.Tensor, chunk: "Chunk") -> torch.Tensor:
        context.chunk = chunk
        output = _timed_add(activation, chunk.term, chunk.shape.forward_ms)
        if not chunk.is_last:
            return output
        context.output = output
        return output.new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        chunk = context.chunk
        source = context.output if chunk.is_last else gradient
        return _timed_add(source, chunk.term, chunk.shape.backward_ms), None


class Chunk(torch.nn.Module):
    """Each pass adds a term, and the last chunk's output comes back as its gradient.

    So the gradient of a microbatch has been through every transfer of that microbatch.
    """

    def __init__(self, config: Any, shape: Shape, stage: int, index: int) -> None:
        super().__init__()
        place = index * shape.stages + stage
        self.config, self.shape, self.term = config, shape, place + 1
        self.is_first, self.is_last = place == 0, place == shape.stages * shape.chunks - 1
        # Megatron reads these two.
        self.model_type, self.vp_stage = None, index

    def set_input_tensor(self, tensors: list[torch.Tensor]) -> None:
        [self._received] = tensors

    def forward(self, microbatch: torch.Tensor | None) -> torch.Tensor:
        output: torch.Tensor = _Passes.apply(microbatch if self.is_first else self._received, self)
        return output


def expected_gradient(microbatch: torch.Tensor, shape: Shape) -> torch.Tensor:
    return microbatch + 2 * sum(range(1, shape.stages * shape.chunks + 1))
