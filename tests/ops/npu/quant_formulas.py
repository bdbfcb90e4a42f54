"""Quantisation in float64, for the formulas of every operator that quantises."""

import struct

import torch

from tests.ops.npu.table import Typed


def limits(bits):
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def saturated(exact, dtype=torch.int8):
    """The result of rounding `exact` to an integer dtype."""
    return Typed(exact.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max), dtype)


def pack_int4(values):
    """From integers in [-8, 7] of shape [..., 8n] to int32 [..., n]."""
    digits = values.long().reshape(*values.shape[:-1], values.size(-1) // 8, 8) % 16
    return (digits * 16 ** torch.arange(8)).sum(-1).to(torch.int32)


def unpack_int4(words):
    digits = words.long()[..., None] // 16 ** torch.arange(8) % 16
    return torch.where(digits < 8, digits, digits - 16).flatten(-2).to(torch.int8)


def rounded(exact, bits=8):
    """An int8 result, or a packed int4 one. That is compared exactly, so keep it away from ties."""
    return saturated(exact) if bits == 8 else pack_int4(exact.round().clamp(*limits(bits)))


def per_token(x, bits=8):
    """The values and scales of symmetric dynamic quantisation."""
    scale = x.abs().amax(-1) / limits(bits)[1]
    values = x / torch.where(scale == 0, 1, scale)[..., None]
    return rounded(values, bits), Typed(scale, torch.float32)


def per_token_asymmetric(x, bits=8):
    """The values, scales and offsets."""
    least, most = limits(bits)
    spread = x.amax(-1) - x.amin(-1)
    scale = torch.where(spread == 0, 1, spread / (most - least))
    offset = most - x.amax(-1) / scale
    values = x / scale[..., None] + offset[..., None]
    return rounded(values, bits), Typed(scale, torch.float32), Typed(offset, torch.float32)


def encode_scale(scale, offset=None):
    """The int64 that holds 19 bits of a scale and 9 of an offset."""

    def encode(factor, shift):
        (bits,) = struct.unpack("I", struct.pack("f", factor))
        return bits - bits % 2**13 + min(max(round(shift), -256), 255) % 512 * 2**37 + 2**46

    scale, offset = torch.broadcast_tensors(scale, torch.zeros(()) if offset is None else offset)
    words = map(encode, scale.flatten().tolist(), offset.flatten().tolist())
    return torch.tensor(list(words), dtype=torch.int64).reshape(scale.shape)


def decode_scale(scale):
    """A floating scale passes through."""
    if scale.is_floating_point():
        return scale.double()
    words = [word % 2**32 - word % 2**13 for word in scale.flatten().tolist()]
    factors = [struct.unpack("f", struct.pack("I", word))[0] for word in words]
    return torch.tensor(factors, dtype=torch.float64).reshape(scale.shape)


def decode_offset(encoded):
    field = encoded.long() // 2**37 % 512
    return torch.where(field < 256, field, field - 512).double()


def group_of_each_row(group_list, rows, cumulative=True):
    """Rows after the last group get `len(group_list)`."""
    ends = group_list if cumulative else group_list.cumsum(0)
    return (torch.arange(rows)[:, None] >= ends).sum(1)
