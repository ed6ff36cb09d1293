"""Uploads in fewer bits: each block of values travels as whole numbers and one scale."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ffscil.addons.grams import (
    gram_from_root,
    joined_roots,
    scatter_root,
    split_roots,
    triangular,
    upper_matrix,
)
from ffscil.addons.hooks import AddOn, Merge, SiteStep, Turn
from ffscil.method import RUNNING_STATISTICS, Method, Update, Upload
from ffscil.tensors import Tensors

BLOCK = 128  # values that share a scale
CODES, SCALES, SHAPE = ":codes", ":scales", ":shape"  # they end the names of a tensor's three parts
CHANGE = ":change"  # it ends the name of a trained tensor's difference from the download
ROOT = ":sqrt"  # it ends the name of a root that travels in place of a Gram matrix, or of squares
GRAM_ROOT = "gram:root"  # the root of what the class means leave of the class statistics' Gram matrix
BITS_OF_TYPE = {torch.int16: 16, torch.int8: 8, torch.uint8: 4}  # a byte holds two codes of 4 bits
LEAST_BITS_IF_MAGNIFIED = 8
# Features have a large common part, whose rounding errors would drown their differences. Where no class means carry
# that part, a Gram matrix's leading axes travel apart.
LEADING, LEADING_AXES, LEADING_BITS = ":leading", 8, 16


def largest_code(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def encoded(name: str, tensor: Tensor, bits: int, rounding: Callable[[Tensor], Tensor] = torch.round) -> Tensors:
    """Encode a tensor. Zeros, signs, each block's largest magnitude, scalars and masks are kept exactly."""
    blocks = _in_blocks(tensor.to(torch.promote_types(tensor.dtype, torch.float32)))
    scales = blocks.abs().amax(1, keepdim=True)
    steps = blocks / torch.where(scales > 0, scales, 1) * largest_code(bits)
    codes = rounding(steps).flatten()[: tensor.numel()]
    return {
        name + CODES: _packed(codes, bits),
        name + SCALES: scales[:, 0].to(tensor.dtype),
        name + SHAPE: torch.tensor(tensor.shape, dtype=torch.int32, device=tensor.device),
    }


def decoded(name: str, message: Tensors) -> Tensor:
    bits = BITS_OF_TYPE[message[name + CODES].dtype]
    scales, shape = message[name + SCALES], message[name + SHAPE].tolist()
    codes = _unpacked(message[name + CODES], bits).to(scales.device, torch.promote_types(scales.dtype, torch.float32))
    count = math.prod(shape)
    values = _in_blocks(codes[:count]) / largest_code(bits) * scales[:, None]
    return values.flatten()[:count].view(shape).to(scales.dtype)


def values_in(message: Tensors) -> int:
    """Count the values that a message stands for, whether or not it is encoded."""
    plain = sum(tensor.numel() for name, tensor in message.items() if not name.endswith((CODES, SCALES, SHAPE)))
    return plain + sum(math.prod(shape.tolist()) for name, shape in message.items() if name.endswith(SHAPE))


def _in_blocks(tensor: Tensor) -> Tensor:
    return functional.pad(tensor.flatten(), (0, -tensor.numel() % BLOCK)).view(-1, BLOCK)


def _packed(codes: Tensor, bits: int) -> Tensor:
    if bits > 4:
        return codes.to(torch.int16 if bits == 16 else torch.int8)
    pairs = functional.pad(codes + largest_code(bits), (0, len(codes) % 2)).view(-1, 2)
    return (16 * pairs[:, 0] + pairs[:, 1]).to(torch.uint8)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    if bits > 4:
        return packed
    return torch.stack([packed // 16, packed % 16], 1).flatten().int() - largest_code(bits)


class Quantising(AddOn):
    """Quantises any upload. What a method declares lets some tensors take a form that suffers less.

    A trained tensor travels as its change, which is far smaller than itself, and zero where nothing was trained.
    A Gram matrix travels as a triangular root, since rounding its own entries would give it negative eigenvalues.
    Sums of squares travel as their square roots, rounded up, since the server divides by them.
    """

    setting = "upload.bits"

    def __init__(self, method: Method, bits: int) -> None:
        super().__init__(method)
        self.bits = bits

    def notes(self, is_real: bool) -> list[str]:
        return [f"{self.setting}={self.bits} quantises every floating-point tensor of an upload"]

    def at_site(self, step: SiteStep, turn: Turn) -> Update:
        update, upload = step(turn), self.upload(turn.phase)
        tensors = _for_rounding(update.message, upload, turn.download)
        message: Tensors = {}
        for name, tensor in tensors.items():
            if not tensor.is_floating_point():
                message[name] = tensor
            else:
                message |= encoded(name, tensor, self._bits_of(name, upload, tensors), _rounding_of(name, upload))
        return replace(update, message=message)

    def _bits_of(self, name: str, upload: Upload, tensors: Tensors) -> int:
        """Give more bits to small tensors whose errors the server's inverse or division magnifies."""
        if name.endswith(LEADING):
            return LEADING_BITS
        is_beside_gram = GRAM_ROOT in tensors and name in ("means", "sums")
        is_divisor = name.removesuffix(ROOT) in upload.squares
        return max(self.bits, LEAST_BITS_IF_MAGNIFIED) if is_beside_gram or is_divisor else self.bits

    def at_server(self, messages: list[Tensors], merge: Merge) -> list[Tensors]:
        return [_restored(_all_decoded(message), self.upload(merge.phase), merge.download) for message in messages]


def _rounding_of(name: str, upload: Upload) -> Callable[[Tensor], Tensor]:
    if name.removesuffix(ROOT) in upload.squares:
        return torch.ceil
    # A change that is rounded towards zero cannot take a variance below zero.
    return torch.trunc if name.removesuffix(CHANGE).endswith(RUNNING_STATISTICS) else torch.round


def _all_decoded(message: Tensors) -> Tensors:
    tensors = {name: tensor for name, tensor in message.items() if not name.endswith((CODES, SCALES, SHAPE))}
    for name in (name.removesuffix(CODES) for name in message if name.endswith(CODES)):
        tensors[name] = decoded(name, message)
    return tensors


def _for_rounding(message: Tensors, upload: Upload, download: Tensors) -> Tensors:
    message = dict(message)
    for name, start in upload.starts(download).items():
        if name in message and message[name].shape == start.shape:
            message[name + CHANGE] = message.pop(name) - start
    if upload.gram and "gram" in message:
        root = scatter_root(message.pop("gram"), _means(message), message["counts"])
        message[GRAM_ROOT] = triangular(root)
    for name in message.keys() & set(upload.grams):
        message[name + LEADING], message[name + ROOT] = split_roots(message.pop(name), LEADING_AXES)
    for name in message.keys() & set(upload.squares):
        message[name + ROOT] = message.pop(name).sqrt()
    return message


def _restored(message: Tensors, upload: Upload, download: Tensors) -> Tensors:
    for name, start in upload.starts(download).items():
        if name + CHANGE in message:
            message[name] = start + message.pop(name + CHANGE).view(start.shape)
    if GRAM_ROOT in message:
        message["gram"] = gram_from_root(upper_matrix(message.pop(GRAM_ROOT)), _means(message), message["counts"])
    for name in (name for name in (*upload.grams, *upload.squares) if name + ROOT in message):
        root = message.pop(name + ROOT)
        message[name] = joined_roots(message.pop(name + LEADING), root) if name in upload.grams else root.square()
    return message


def _means(message: Tensors) -> Tensor:
    return message["means"] if "means" in message else message["sums"] / message["counts"][:, None]
