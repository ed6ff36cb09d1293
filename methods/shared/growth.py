"""Changes to a finished state: room for more classes, images that are added or taken out, and parts left out."""

import torch
from torch import Tensor

from ffscil.method import LocalData, Method, Phase, Shape, Task, Tensors

SUMMED = ("counts", "sums", "gram")  # the parts of a report that add up over images


def without(state: Tensors, *parts: str) -> Tensors:
    """Return the state without the groups and the single tensors that have these names."""
    return {name: tensor for name, tensor in state.items() if name.partition("/")[0] not in parts}


def with_empty_rows(table: Tensor, count: int, value: int = 0) -> Tensor:
    return torch.cat([table, table.new_full((count, *table.shape[1:]), value)])


def with_room(state: Tensors, task: Task, *names: str) -> Tensors:
    """Add a row of zeros to each of these tensors of the state, for each class of `task`."""
    return state | {name: with_empty_rows(state[name], task.ways) for name in names}


def revisit(shape: Shape) -> Task:
    """Make a task after the last one, which brings no class of its own and may bring images of any."""
    return Task(len(shape.tasks), 0, shape.class_count, rounds=1, shared_images=False, is_lesson=True)


def reported(method: Method, state: Tensors, data: LocalData, task: Task, withdrawn: bool = False) -> Tensors:
    """Return the state once one client has reported these images, or has withdrawn its report, and `task` is closed."""
    phase = Phase(task, 0, "statistics")
    report = method.client_update(method.broadcast(state, phase), {}, data, phase).message
    if withdrawn:
        report = report | {name: -report[name] for name in SUMMED if name in report}
    return method.end_task(method.aggregate(state, [report], phase), task)


class ClassStatistics(Method):
    """A method whose classes are sums over their images, which clients send in a phase named "statistics"."""

    def grow(self, state: Tensors, task: Task) -> Tensors:
        return with_room(state, task, "means", "counts")

    def with_images(self, state: Tensors, data: LocalData) -> Tensors:
        return reported(self, state, data, revisit(self.shape))

    def without_images(self, state: Tensors, data: LocalData, counts: Tensor) -> Tensors:
        return reported(self, state, data, revisit(self.shape), withdrawn=True)
