"""Figures that go into a paper unedited. The names here are those that any figure is drawn with."""

from ffscil.reporting.figures.style import COLOURS, MARKERS, add_legend, panels

__all__ = ["COLOURS", "MARKERS", "add_legend", "panels"]
