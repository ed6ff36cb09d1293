"""An experiment's grid: a list of values for each of some settings, and every combination of them."""

import json
import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from ffscil.io import limits
from ffscil.plan import SAME_RESULTS, with_dotted_keys

Grid = dict[str, list[Any]]


def checked_grid(given: Mapping[str, Any]) -> Grid:
    """Put a grid under dotted keys, in the file's order. A mistake raises ValueError, as pydantic expects."""
    grid = with_dotted_keys(given)
    for key, values in grid.items():
        if key == "seed":
            raise ValueError("a grid has no seeds. List them at the top of the file, as in seeds = [0, 1]")
        if key in SAME_RESULTS:
            raise ValueError(f"the grid has {key}, which does not tell runs apart. Move it to the settings")
        if not isinstance(values, list) or not values:
            raise ValueError(
                f"the grid's {key} is not a list of values. Write it as {key} = [1, 2, 4], or move it above [grid] or "
                "into the settings"
            )
        if len(values) > limits.LIST_ITEMS:
            raise ValueError(f"the grid's {key} has {len(values):,} values, and the limit is {limits.LIST_ITEMS:,}")
        if any(isinstance(value, Mapping) for value in values):
            raise ValueError(f"the grid's {key} lists tables. Give each setting its own list, or write variants")
        texts = [value_text(value) for value in values]
        for place, value in enumerate(values):
            if value in values[:place] or texts[place] in texts[:place]:
                raise ValueError(f"the grid's {key} lists {texts[place]} twice. Remove one")
    return grid


def point_count(grid: Grid) -> int:
    return math.prod(len(values) for values in grid.values())


def points(grid: Grid) -> list[dict[str, Any]]:
    """List every combination of values. The last setting changes fastest."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def point_text(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in point.items())
