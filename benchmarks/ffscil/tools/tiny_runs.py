"""A method's whole path, from data to record, on random networks that are too small to need time or a download."""

import io
import os
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

from ffscil.backbones.cache import LIMIT_VARIABLE
from ffscil.plan import plan_run
from ffscil.registry import MethodInfo
from ffscil.runs.runner import LoadedData, prepare

SETTINGS = {
    "backbone.name": "vit_tiny_patch16_224",
    "backbone.weights": "random",
    "backbone.size": 32,
    "backbone.cnn": "test_resnet",
    "backbone.cnn_weights": "random",
    "backbone.cnn_statistics": "trained",
    "augment": "crop",
    "shots": 2,
    "split.few_shot_tasks": 1,
    "split.base_images": 4,
    "split.test_images": 2,
    "federation.clients_per_round": 2,
    "federation.base_rounds": 1,
    "federation.rounds": 1,
    "evaluation.curve_batch_sizes": [2],
}
_loaded: LoadedData = {}


def tiny_run(method: MethodInfo, device: str) -> float:
    """Take the method through a base task and a few-shot task, and give the seconds that this took."""
    encoders = {f"method.{key}": "random" for key in method.text_encoders}
    plan = plan_run(method, "demo", None, SETTINGS | encoders | {"device": device})
    began = time.perf_counter()
    with (
        tempfile.TemporaryDirectory(prefix="ffscil-doctor-") as scratch,
        mock.patch.dict(os.environ, {LIMIT_VARIABLE: "0"}),  # these features are of no use to a real run
        redirect_stderr(io.StringIO()),
    ):
        prepare(plan, None, Path(scratch), _loaded).execute()
    return time.perf_counter() - began
