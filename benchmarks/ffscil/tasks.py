"""What a method may know of its tasks: sizes and class names, but no image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    """A group of classes that arrive together. Task 0 is the base task."""

    index: int
    start: int
    """The task's first class."""
    stop: int
    """One more than its last class, which is also the number of classes that have arrived with it."""
    rounds: int
    shared_images: bool = True
    """Whether all holders of a class have the same images of it. Their counts must then not be added."""
    is_lesson: bool = False
    """Whether a finished model is taught this task, as by `ffscil learn`. The run did not foresee it."""

    @property
    def is_base(self) -> bool:
        return self.index == 0

    @property
    def classes(self) -> slice:
        """Give the task's classes as a slice, as in `logits[:, task.classes]`."""
        return slice(self.start, self.stop)

    @property
    def ways(self) -> int:
        """Count the task's classes."""
        return self.stop - self.start


@dataclass(frozen=True)
class Shape:
    """The outline of a whole run, which a method has as `self.shape`."""

    class_names: list[str]
    """The names of all classes, in order of arrival."""
    tasks: list[Task]
    image_side: int
    """The side of the square images that the method gets, in pixels."""
    mirror: bool
    """Whether a mirrored image keeps its class."""
    augment: str
    """The run's setting of this name. So are `crops` and `query`."""
    crops: str = "clamped"
    query: str = "view"

    @property
    def class_count(self) -> int:
        return len(self.class_names)
