"""A quicker start for the commands that need torch."""

import gc
import sys
from importlib import import_module


def import_networks() -> None:
    """Python's garbage collector would search torch's and timm's many objects again and again, and find nothing."""
    if "timm" in sys.modules:
        return
    gc.disable()
    try:
        import_module("timm")
        gc.freeze()
    finally:
        gc.enable()
