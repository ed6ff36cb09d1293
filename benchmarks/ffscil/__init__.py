"""Benchmark and reproduction suite for federated few-shot class-incremental learning."""

from ffscil.api import as_avalanche, load_model, load_results, run
from ffscil.errors import RunFailed, UserError

__all__ = ["RunFailed", "UserError", "as_avalanche", "load_model", "load_results", "run"]
