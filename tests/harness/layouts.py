"""Tensors in the forms that users pass, each inside memory that is watched byte by byte."""

import numpy as np
import torch

import ucc_rs
from harness import device

LAYOUTS = [
    "dense",
    "storage_offset",
    "unaligned",
    "transposed",
    "channels_last",
    "every_other",
    "padded_rows",
    "needs_grad",
    "inference",
]

_GUARD_BYTES = 64
_GUARD = 0xA5


def _strides(shape, layout):
    """The strides of a layout, and the number of elements that it spans."""
    order = list(reversed(range(len(shape))))
    if layout == "transposed":
        order.reverse()
    elif layout == "channels_last" and len(shape) > 1:
        order.remove(1)
        order.insert(0, 1)
    strides, step = [0] * len(shape), 2 if layout == "every_other" else 1
    for position, dimension in enumerate(order):
        strides[dimension] = step
        padding = 3 if layout == "padded_rows" and position == 0 else 0
        step *= max(shape[dimension], 1) + padding
    return strides, step


class Watched:
    """`tensor` holds `content` in a layout, with guard bytes around it and in its gaps.

    On a device it does so only in the order of the current stream, which is running late.
    """

    def __init__(self, content, layout="dense"):
        self._shape, self._width = tuple(content.shape), content.dtype.itemsize
        self._strides, span = _strides(self._shape, layout)
        offset = _GUARD_BYTES // self._width + (layout == "storage_offset")
        self._start = offset * self._width
        length = self._start + span * self._width + _GUARD_BYTES
        # PyTorch's own copies fault on a 16-byte element that is not aligned.
        skew = int(layout == "unaligned" and self._width < 16)
        empty = ucc_rs.empty if layout == "shared" else torch.empty
        self._memory = empty(length + skew, dtype=torch.uint8).numpy()[skew:]
        self._memory.fill(_GUARD)
        self._write(self._memory, content)
        with torch.inference_mode(layout == "inference"):
            self._bytes = torch.from_numpy(self._memory)
            if device.mine().type != "cpu":
                self._bytes = device.late(self._bytes, 1)
            flat = self._bytes.view(content.dtype)
            self.tensor = flat.as_strided(self._shape, self._strides, offset)
        if layout == "needs_grad" and (content.is_floating_point() or content.is_complex()):
            self.tensor = self.tensor.detach().requires_grad_()

    def _write(self, memory, content):
        if content.numel():
            element = f"u{self._width}" if self._width < 16 else "V16"
            strides = [stride * self._width for stride in self._strides]
            view = np.ndarray(self._shape, element, memory, self._start, strides)
            source = content.contiguous().view(-1).view(torch.uint8).numpy()
            view[...] = source.view(element).reshape(self._shape)

    def assert_holds(self, content, what="the tensor"):
        """The tensor has exactly the bits of `content`, and no byte beside it has changed."""
        wanted = np.full_like(self._memory, _GUARD)
        self._write(wanted, content)
        actual = self._bytes.cpu().numpy()
        if not np.array_equal(actual, wanted):
            wrong = np.flatnonzero(actual != wanted) - self._start
            raise AssertionError(
                f"{what} of shape {self._shape} and strides {self._strides} has {len(wrong)} "
                f"wrong bytes, from byte {wrong[0]} to byte {wrong[-1]}"
            )
