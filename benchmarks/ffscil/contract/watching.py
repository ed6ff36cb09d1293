"""A stand-in for a method, which passes each step on and looks at what the step did."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, cast

import numpy as np
from torch import Tensor

from ffscil.contract.hidden_state import Snapshot, content_of, own_modules
from ffscil.contract.rules import Breach, Rule
from ffscil.method import LocalData, Method, Phase, Task, Update
from ffscil.protocol.returns import located
from ffscil.registry import find_method
from ffscil.runs.runner import Run

TESTING_STEPS = ("predict", "predict_released", "route")
STATE_STEPS = ("start_task", "aggregate", "end_task")  # their result takes the state's place
STEPS = ("check", "initial_state", "phases", "broadcast", "client_update", "notes", *STATE_STEPS, *TESTING_STEPS)
KEEPING_CURE = (
    "Return it in the state, or in a client's private state, and send what the server needs in Update.message. Only "
    "those are counted as traffic and restored on a resume. Set constants in __init__, and build networks and "
    "optimisers inside the step that trains them."
)
BACKBONE_CURE = "Other runs and the feature cache share the backbone. Adapt it through Slots, or work on a copy."


@dataclass(frozen=True)
class Call:
    name: str
    step: str  # with its file and line
    result: str  # a digest
    random_states: dict[str, int]  # by library, where the step left its global generator, if it touched it
    is_before_few_shot_tasks: bool


@dataclass
class Watch:
    """What one run showed. A run that is resumed has a new method object each time, and one watch."""

    seed: int  # of Python's and NumPy's generators, which differ between two processes as they do between two watches
    closely: bool = False  # whether to look for what is kept or changed in place
    calls: dict[str, Call] = field(default_factory=dict)  # by step and point of the run
    breaches: list[Breach] = field(default_factory=list)
    states: list[dict[str, Tensor]] = field(default_factory=list)  # at the end of each task
    method: Any = None  # the latest

    def over(self, run: Run) -> Run:
        return replace(run, method_class=cast(type[Method], partial(Watched, self, run)))

    def note(self, breach: Breach) -> None:
        if not any((breach.rule, breach.step) == (known.rule, known.step) for known in self.breaches):
            self.breaches.append(breach)


class Watched:
    def __init__(self, watch: Watch, run: Run, settings: Any, shape: Any, backbone: Any) -> None:
        self._watch, self._class, self._backbone = watch, run.method_class, backbone
        source = find_method(run.plan.method.name).source
        self._files = source.files if source else {}
        before = Snapshot(None, backbone, {})
        with self._seeded():
            self.method = run.method_class(settings, shape, backbone)
        watch.method = self.method
        if changed := Snapshot(None, backbone, {}).changes_since(before):
            what = f"{located(run.method_class.__init__)} changed {changed[0]}."
            watch.note(Breach(Rule.KEEPS_NOTHING, "__init__", what, BACKBONE_CURE))
        self._snapshot = self._look()
        for empty in self._snapshot.caches:  # as in a new process
            empty()

    def __getattr__(self, name: str) -> Any:
        step = getattr(self.method, name)
        return wraps(step)(partial(self._call, name, step)) if name in STEPS else step

    def _look(self) -> Snapshot:
        return Snapshot(self.method, self._backbone, own_modules(self._class, self._files))

    @contextmanager
    def _seeded(self) -> Iterator[dict[str, int]]:
        """Seed Python and NumPy for the block. Once it has ended, the result holds the generators that it used."""
        random.seed(self._watch.seed)
        np.random.seed(self._watch.seed)
        before, used = _random_states(), dict[str, int]()
        yield used
        used |= {library: state for library, state in _random_states().items() if state != before[library]}

    def _call(self, name: str, step: Callable[..., Any], *given: Any) -> Any:
        lent = _lent(name, given) if self._watch.closely else {}
        before = {what: _digest(value) for what, value in lent.items()}
        with self._seeded() as used:
            result = step(*given)
        moment = ", ".join([name, *(_moment(value) for value in given if isinstance(value, Task | Phase | LocalData))])
        # A step that is repeated after a kill counts with its later result. Testing has many batches, so its first.
        if name not in TESTING_STEPS or moment not in self._watch.calls:
            tasks = [v.task if isinstance(v, Phase) else v for v in given if isinstance(v, Task | Phase)]
            is_early = all(task.is_base for task in tasks)
            self._watch.calls[moment] = Call(name, located(step), _digest(result), used, is_early)
        if name == "end_task":
            self._watch.states.append(result)
        for what in (what for what, value in lent.items() if _digest(value) != before[what]):
            cure = "Work on a copy: tensor.clone(), or `a = a + b` in place of `a += b`."
            self._watch.note(Breach(Rule.COPIES, name, f"{located(step)} changed {what} in place.", cure))
        if self._watch.closely:
            self._note_what_is_kept(name, step)
        return result

    def _note_what_is_kept(self, name: str, step: Callable[..., Any]) -> None:
        earlier, self._snapshot = self._snapshot, self._look()
        if changed := self._snapshot.changes_since(earlier):
            cure = BACKBONE_CURE if changed[0].startswith("self.backbone.model") else KEEPING_CURE
            self._watch.note(Breach(Rule.KEEPS_NOTHING, name, f"{located(step)} changed {changed[0]}.", cure))


def _lent(name: str, given: tuple[Any, ...]) -> dict[str, Any]:
    """Give what a step may read and must not change. Private state, uploads and training images are its own."""
    if not given or not isinstance(given[0], Mapping):
        return {}
    whole = "its download" if name == "client_update" else "the state"
    lent: dict[str, Any] = {f"the tensor '{key}' of {whole}": tensor for key, tensor in given[0].items()}
    if name not in ("client_update", *STATE_STEPS):
        lent["the state's dictionary"] = given[0]
    if name in TESTING_STEPS:
        lent["its images"] = given[1]
    return lent


def _moment(value: Task | Phase | LocalData) -> str:
    if isinstance(value, Phase):
        return f"task {value.task.index}, round {value.round + 1}, phase {value.name}"
    return f"task {value.index}" if isinstance(value, Task) else f"client {value.client}"


def _digest(value: Any) -> str:
    if isinstance(value, Update):
        return _digest({"message": value.message, "private": value.private, "losses": value.losses})
    if isinstance(value, Mapping):
        return str(sorted((str(key), _digest(part)) for key, part in value.items()))
    return content_of(value) if isinstance(value, Tensor) else repr(value)


def _random_states() -> dict[str, int]:
    _, keys, *rest = cast(tuple[Any, ...], np.random.get_state())
    return {"Python": hash(random.getstate()[1]), "NumPy": hash((keys.tobytes(), *rest))}
