"""Named tensors: the form of all state and messages.

A name may begin with a group, as in "teacher/head.weight". A group that has not changed is neither written to the
checkpoint nor sent to the same client again.
"""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Tensors = dict[str, Tensor]

_digests = WeakTensorKeyDictionary()


def grouped(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Put tensors into a group, so that "weight" becomes "GROUP/weight"."""
    return {f"{group}/{name}": tensor for name, tensor in tensors.items()}


def group_of(tensors: Mapping[str, Tensor], group: str) -> Tensors:
    """Take a group's tensors out, so that "GROUP/weight" becomes "weight"."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def by_group(tensors: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """Sort tensors by group, under their full names. Those with no group come under the empty name."""
    groups: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        groups.setdefault(name.partition("/")[0] if "/" in name else "", {})[name] = tensor
    return groups


def byte_count(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def value_count(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())


def detached_on_device(tensors: Mapping[str, Tensor], device: torch.device) -> Tensors:
    """Give the tensors as a checkpoint would give them back, so that a resumed run computes alike.

    MPS lacks fp64, so such tensors stay on the CPU.
    """
    return {
        name: (t.detach() if t.requires_grad else t).to("cpu" if t.dtype == torch.float64 else device).contiguous()
        for name, t in sorted(tensors.items())
    }


def row_digests(tensor: Tensor) -> list[bytes]:
    rows = tensor.detach().cpu().contiguous().view(len(tensor), -1).view(torch.uint8).numpy()
    return [xxhash.xxh3_128_digest(row.data) for row in rows]


def digest(tensors: Mapping[str, Tensor]) -> str:
    """Hash the names, shapes and values. A tensor that has not changed is not read again."""
    total = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        version, content = _digests.get(tensor, (None, b""))
        if version != tensor._version or tensor.requires_grad:  # fused optimisers leave the version as it was
            content = row_digests(tensor.reshape(1, -1))[0] if tensor.numel() else b""
            _digests[tensor] = (tensor._version, content)
        total.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode() + content)
    return total.hexdigest()
