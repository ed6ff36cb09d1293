"""Choosing the records that stand behind each row of a report."""

from ffscil.reporting.sources.matching import other_copy_warning

__all__ = ["other_copy_warning"]
