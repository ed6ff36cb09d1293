"""What a method may know of the scenario: sizes and class names, and no image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    index: int
    start: int  # the task's classes are start..stop-1
    stop: int
    rounds: int
    shared_images: bool = True  # all holders of a class have the same images, so their counts must not be added

    @property
    def is_base(self) -> bool:
        return self.index == 0

    @property
    def classes(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def ways(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Shape:
    class_names: list[str]  # in order of arrival
    tasks: list[Task]
    image_side: int
    mirror: bool  # whether a mirrored image keeps its class
    augment: str
    crops: str = "clamped"
    query: str = "view"

    @property
    def class_count(self) -> int:
        return len(self.class_names)
