"""Inputs that every rank can reproduce, and reductions as one process computes them."""

import functools
import math
import random

import torch

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]

_ARITHMETIC = ["SUM", "PRODUCT", "MIN", "MAX"]
_BITWISE = ["BAND", "BOR", "BXOR"]
REDUCE_OPS = [*_ARITHMETIC, "AVG", *_BITWISE, "PREMUL_SUM"]
OPS_OF = {
    **{dtype: [*_ARITHMETIC, "AVG", "PREMUL_SUM"] for dtype in FLOATS + FLOAT8},
    **{dtype: [*_ARITHMETIC, "AVG", *_BITWISE] for dtype in SIGNED + UNSIGNED},
    **{dtype: ["SUM", "AVG", "PREMUL_SUM"] for dtype in COMPLEX},
    torch.bool: _ARITHMETIC + _BITWISE,
}

_COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_WINDOW_STARTS = 4096


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def premul_factor(rank):
    return 2.0 ** (rank % 3 - 1)


@functools.lru_cache(maxsize=8)
def _noise(dtype, op, length):
    """Random values whose reduction is exact in any order, on up to 8 ranks."""
    generator = torch.Generator().manual_seed(length)
    if dtype == torch.bool:
        # Biased, or nearly every OR of several ranks would be true and every AND false.
        share = 0.8 if op in ("PRODUCT", "MIN", "BAND") else 0.2
        return torch.rand(length, generator=generator) < share
    if op is None or dtype in SIGNED + UNSIGNED:
        words = torch.empty(length * dtype.itemsize // 8, dtype=torch.int64)
        return words.random_(-(2**63), None, generator=generator).view(dtype)
    if dtype.is_complex:
        return _noise(dtype.to_real(), op, 2 * length).view(dtype)
    if op == "PRODUCT":
        choices = torch.tensor([-2, -1, -0.5, 0.5, 1, 2], dtype=dtype)
        return choices[torch.randint(len(choices), (length,), generator=generator)]
    return torch.randint(-7, 8, (length,), generator=generator, dtype=torch.int8).to(dtype)


def values(shape, dtype, op, *key):
    """A read-only tensor that depends only on the arguments. With no `op`, any bit pattern."""
    count = math.prod(shape)
    length = _WINDOW_STARTS + (1 << max(count, 4096).bit_length())
    start = random.Random(repr(key)).randrange(_WINDOW_STARTS)
    return _noise(dtype, op, length)[start : start + count].view(shape)


def rough_inputs(size, count, dtype):
    """Values of mixed magnitude, whose sum changes with the order of the additions."""
    generator = torch.Generator().manual_seed(count)
    scale = 2.0 ** torch.randint(-6, 3, (size, count), generator=generator)
    return list((torch.randn(size, count, generator=generator).double() / 3 * scale).to(dtype))


def reduced(op, inputs, factor=premul_factor):
    """The promised result of reducing one tensor per rank."""
    dtype = inputs[0].dtype
    if dtype.is_complex:
        parts = reduced(op, [torch.view_as_real(tensor) for tensor in inputs], factor)
        return torch.view_as_complex(parts)
    if dtype in UNSIGNED:
        return _reduced_unsigned(op, inputs)
    if dtype.is_floating_point and dtype.itemsize < 4:
        inputs = [tensor.float() for tensor in inputs]
    if op == "PREMUL_SUM":
        inputs = [tensor * factor(rank) for rank, tensor in enumerate(inputs)]
    result = functools.reduce(_COMBINE[op], inputs)
    if op == "AVG":
        rounding = None if dtype.is_floating_point else "trunc"
        result = torch.div(result, torch.full_like(result, len(inputs)), rounding_mode=rounding)
    return result.to(dtype)


def _reduced_unsigned(op, inputs):
    """PyTorch has almost no arithmetic on wide unsigned types, so this uses the signed ones."""
    dtype = inputs[0].dtype
    signed = SIGNED[UNSIGNED.index(dtype)]
    if op == "AVG":
        total = _reduced_unsigned("SUM", inputs)
        return torch.from_numpy(total.reshape(-1).numpy() // len(inputs)).view(total.shape)
    # Flipping the top bit turns unsigned order into signed order.
    flip = torch.iinfo(signed).min if op in ("MIN", "MAX") else 0
    return (reduced(op, [tensor.view(signed) ^ flip for tensor in inputs]) ^ flip).view(dtype)
