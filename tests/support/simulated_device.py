"""An accelerator without hardware. Its tensors hold CPU data, obey CUDA's rules on mixing devices, and are counted.

Importing this registers a backend that torch cannot remove again, so only device_counts.py does, in its own process.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from ffscil import devices

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FILLING = {aten.fill_, aten.masked_fill, aten.masked_fill_}
# Like views, these launch no kernel.
FREE = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# The host needs their result, or its size, before it can go on.
BLOCKING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.is_nonzero,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}


class Backend(backend_registration._DummyBackendModule):
    """`torch.simulated`. Random numbers come from the CPU's generator, so it has no state of its own."""

    def get_rng_state(self, device=None):
        return torch.empty(0, device="cpu")

    def set_rng_state(self, state, device=None):
        pass

    def synchronize(self, device=None):
        pass

    def is_current_stream_capturing(self):
        return False

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("simulated", Backend())
DEVICE, CPU = torch.device("simulated", 0), torch.device("cpu")


class Misplaced(RuntimeError):
    """A real accelerator would refuse this operation."""


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        layout = {"strides": content.stride(), "storage_offset": content.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, content.shape, dtype=content.dtype, device=DEVICE, **layout)
        tensor.content = content
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError(f"{operator} got a simulated tensor outside `simulation()`")

    def __repr__(self):
        return f"DeviceTensor({self.content})"

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise Misplaced("numpy() needs a tensor on the CPU")
        return self.detach().cpu().numpy()

    def follow_content(self):
        """After an operation such as `squeeze_`, which changed the content's shape in place."""
        content = self.content
        if (self.shape, self.stride()) != (content.shape, content.stride()):
            with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
                aten.as_strided_.default(self, content.shape, content.stride(), content.storage_offset())


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def converted(value, convert):
    if isinstance(value, (list, tuple)):
        parts = [converted(part, convert) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return convert(value) if isinstance(value, torch.Tensor) else value


def is_on_device(tensor):
    return isinstance(tensor, DeviceTensor)


def content_of(tensor):
    return tensor.content if is_on_device(tensor) else tensor


def calling_line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(("ffscil.", "torchdiffeq.")):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"


def check_placement(operator, args, tensors):
    """Beside device tensors, CUDA takes CPU tensors only as indices, or as scalars that it does not write to."""
    family = operator.overloadpacket
    if family in INDEXING:
        tensors = list(tensors_in([args[0], *args[2:]]))
    takes_scalars = torch.Tag.pointwise in operator.tags or family in INDEXING | FILLING or "_foreach" in str(family)
    misplaced = [tensor for tensor in tensors if not is_on_device(tensor) and (tensor.dim() or not takes_scalars)]
    if operator._schema.is_mutable:
        misplaced += [tensor for tensor in tensors_in(args[:1]) if not is_on_device(tensor)]
    if misplaced:
        shape = tuple(misplaced[0].shape)
        raise Misplaced(f"{operator} at {calling_line()} got device tensors and a CPU tensor of shape {shape}")


def must_wait(operator, args):
    family = operator.overloadpacket
    if family in INDEXING:  # a mask's count is needed first, and indices on the CPU must travel
        return any(index.dtype == torch.bool or not is_on_device(index) for index in tensors_in(args[1]))
    return family in BLOCKING or operator is aten.repeat_interleave.Tensor


@dataclass
class Counts:
    operations: Counter = field(default_factory=Counter)  # by operator
    waits: Counter = field(default_factory=Counter)  # of the host for the device, by calling line
    to_host: list = field(default_factory=list)  # the calling line and the number of values of each copy


class Simulation(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = list(tensors_in([*args, *kwargs.values()]))
        reads_device = any(map(is_on_device, tensors))
        lands_on_device = kwargs["device"].type == DEVICE.type if kwargs.get("device") else reads_device
        if not (reads_device or lands_on_device):
            return operator(*args, **kwargs)

        if operator is aten._to_copy.default:
            self._count_copy(args[0], lands_on_device, kwargs.get("non_blocking"))
        elif operator is aten.copy_.default:
            self._count_copy(args[1], is_on_device(args[0]), args[2:] == (True,))
        elif reads_device:
            check_placement(operator, args, tensors)
            if must_wait(operator, args):
                self.counts.waits[calling_line()] += 1
        if not (operator.is_view or operator.overloadpacket in FREE):
            self.counts.operations[operator] += 1

        named = {key: CPU if key == "device" else converted(value, content_of) for key, value in kwargs.items()}
        result = operator(*converted(args, content_of), **named)
        written = {id(content_of(tensor)): tensor for tensor in tensors} if operator._schema.is_mutable else {}

        def placed(content):
            if (tensor := written.get(id(content))) is not None:
                if is_on_device(tensor):
                    tensor.follow_content()
                return tensor
            if lands_on_device and content.dtype == torch.float64:
                raise Misplaced(f"{operator} at {calling_line()} puts fp64 on the device, and MPS has none")
            return DeviceTensor(content) if lands_on_device else content

        return converted(result, placed)

    def _count_copy(self, source, to_device, non_blocking):
        if is_on_device(source) == to_device:
            return
        if not non_blocking:
            self.counts.waits[calling_line()] += 1
        if not to_device:
            self.counts.to_host.append((calling_line(), source.numel()))


@contextmanager
def simulation():
    """Inside, a run's device `auto` is the simulated one."""
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter cannot change its class in place
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device=) would pass the dispatcher by
    with (
        mock.patch.object(devices, "_choose_device", lambda name: CPU if name == "cpu" else DEVICE),
        torch.autograd.set_multithreading_enabled(False),  # a mode belongs to its thread
        Simulation() as running,
    ):
        yield running
