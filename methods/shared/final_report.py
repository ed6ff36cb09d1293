"""A report at the end of a task, under its final model, in which every image that a client has held counts once."""

from ffscil.method import LocalData, Phase, Task, Tensors

from .reporters import OFFER, assigned


def report_phases(task: Task, name: str) -> list[Phase]:
    """List the report's phases. Where clients share images, they first offer their classes for the server to assign."""
    names = [OFFER, name] if task.shared_images else [name]
    return [Phase(task, task.rounds - 1, one, "participants") for one in names]


def reporters_of(state: Tensors, task: Task) -> Tensors:
    """Return what the report's download must hold for `images_to_report`."""
    return {"reporter": state["reporter"][: task.stop]} if task.shared_images else {}


def images_to_report(data: LocalData, message: Tensors, task: Task) -> LocalData:
    return assigned(data, message["reporter"]) if task.shared_images else data.distinct()
