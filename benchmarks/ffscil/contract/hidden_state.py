"""The attributes of a method, of its backbone and of its modules, as values that can be compared after each step.

What a method hides elsewhere, as in a closure, shows when a repeated or a resumed run gives another result.
"""

import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from io import IOBase
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from pydantic import BaseModel
from torch import Tensor

from ffscil.backbones.cache import FeatureMemo
from ffscil.backbones.cache_keys import Seal
from ffscil.backbones.packed import PackedLinear

PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
PICKLED = (np.ndarray, bytearray, random.Random, np.random.Generator, np.random.RandomState)
# These change by themselves, or hold nothing that a method reads back.
IGNORED = (FeatureMemo, Seal, PackedLinear, ModuleType, FunctionType, logging.Logger, IOBase, random.SystemRandom)


def content_of(tensor: Tensor) -> str:
    """Hash a tensor's values themselves, since a change through `.data` or NumPy leaves no other sign."""
    dense = tensor.detach().to_dense()
    values = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)
    return f"{tuple(tensor.shape)}{tensor.dtype}{xxhash.xxh3_128_hexdigest(values.tobytes())}"


def own_modules(method_class: type, files: Collection[Path]) -> dict[str, ModuleType]:
    """Give the modules of a method's classes, and those of a plug-in's files that have been imported so far."""
    names = {parent.__module__ for parent in method_class.__mro__} - {"builtins", "abc", "typing", "ffscil.method"}
    paths = {str(path) for path in files if path.suffix == ".py"}
    if len(paths) > 1:
        modules = [(name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType]
        names |= {name for name, module in modules if vars(module).get("__file__") in paths}
    return {name: sys.modules[name] for name in sorted(names) if name in sys.modules}


class Snapshot:
    """The values at one moment. It follows attributes and containers, and enters no function or library class."""

    def __init__(self, method: object, backbone: Any, modules: Mapping[str, ModuleType]) -> None:
        self.values: dict[str, str] = {}  # by the path that leads to each, such as self.bank.means
        self.caches: list[Callable[[], None]] = []  # what empties each functools cache
        self._modules = modules
        self._seen: dict[int, Any] = {}
        self._globals: dict[str, set[str]] = {}
        self._note_network(backbone.model)
        waiting = deque([("self", method), ("self.backbone", backbone)])
        for name, module in modules.items():
            short = Path(module.__file__ or name).stem
            waiting.extend((f"{short}.{key}", value) for key, value in _attributes(module))
            self._globals[name] = {f"{short}.{key}" for key in vars(module)}
        while waiting:  # breadth first, so that a value is named by its shortest path
            path, value = waiting.popleft()
            if isinstance(value, PLAIN):
                self.values[path] = repr(value)
            elif not isinstance(value, IGNORED):
                is_new = id(value) not in self._seen
                self._seen[id(value)] = value
                self.values[path] = _summary(value) if is_new else f"the object {id(value)}"
                if is_new:
                    waiting.extend((path + step, part) for step, part in self._parts(value))

    def changes_since(self, earlier: "Snapshot") -> list[str]:
        """List the paths whose values differ. A module that was imported meanwhile has changed nothing by that."""
        imported = tuple(path for name in self._globals.keys() - earlier._globals for path in self._globals[name])
        paths = [path for path in self.values | earlier.values if not path.startswith(imported)]
        return [path for path in paths if self.values.get(path) != earlier.values.get(path)]

    def _note_network(self, network: torch.nn.Module) -> None:
        """The backbone's layers are too many to follow one attribute at a time after every step."""
        for name, layer in network.named_modules(prefix="self.backbone.model"):
            self._seen[id(layer)] = layer
            hooks = [*layer._forward_hooks, *layer._forward_pre_hooks]
            self.values[name] = f"{id(layer)}{hooks}{len(vars(layer))}"
            for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                if tensor is not None:
                    self.values[f"{name}.{key}"] = f"{content_of(tensor)}{tensor.requires_grad}{tensor.grad is None}"

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Tensor):
            if value.is_leaf and value.grad is not None:
                yield ".grad", value.grad
        elif isinstance(value, dict):
            yield from ((f"[{_key(key)}]", part) for key, part in value.items())
        elif isinstance(value, list | tuple | deque):
            yield from ((f"[{place}]", part) for place, part in enumerate(value))
        elif isinstance(value, torch.nn.Module):
            # A network has many empty tables of hooks, and a step may switch it between training and testing.
            parts = ((key, part) for key, part in _attributes(value) if key != "training")
            yield from ((f".{key}", part) for key, part in parts if not isinstance(part, dict | set) or part)
        elif hasattr(type(value), "cache_clear"):
            if value.__module__ in self._modules:
                self.caches.append(value.cache_clear)
        elif not isinstance(value, type) or (value.__module__ in self._modules and not issubclass(value, BaseModel)):
            yield from ((f".{key}", part) for key, part in _attributes(value))


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        return "" if value.is_meta else content_of(value)
    if isinstance(value, torch.Generator):
        return content_of(value.get_state())
    if isinstance(value, PICKLED):
        return xxhash.xxh3_128_hexdigest(pickle.dumps(value))
    return str(sorted(map(repr, value))) if isinstance(value, set | frozenset) else type(value).__name__


def _key(key: Any) -> str:
    return repr(key) if isinstance(key, (*PLAIN, tuple)) else f"{type(key).__name__} {id(key)}"


def _attributes(value: Any) -> list[tuple[str, Any]]:
    attributes = dict(getattr(value, "__dict__", {}))
    slots = getattr(type(value), "__slots__", ())
    attributes |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return [(name, part) for name, part in attributes.items() if not name.startswith("__")]
