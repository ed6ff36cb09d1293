"""A step that returns the wrong kind of thing is named at once, since the error that follows would be in our code."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ffscil.errors import RunFailed


class NotFinite(RunFailed):
    """A client's loss or upload is NaN or infinite."""


def located(step: Callable[..., Any]) -> str:
    """Give the step's name, with the file and line that define it."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    return f"{step.__name__} ({code.co_filename}, line {code.co_firstlineno})" if code else repr(step)


def wrong_return(step: Callable[..., Any], found: str, wanted: str) -> RunFailed:
    return RunFailed(f"{located(step)} gave {found}. It must give {wanted}.")


def kind_of(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def require_tensors(step: Callable[..., Any], given: Any, what: str = "") -> None:
    """Fail unless a step gave named tensors. `what` says where in its result they are, if they are not all of it."""
    wanted = f"a dictionary of tensors by name{what}"
    if not isinstance(given, Mapping):
        raise wrong_return(step, kind_of(given) + what, wanted)
    for name, value in given.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise wrong_return(step, f"{kind_of(value)} under the key {name!r}", wanted)
