"""A model as one ONNX graph from pixels to scores, with a script that runs it without torch."""

import json
import logging
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass
from onnxscript import opset18 as op
from PIL import Image
from torch import Tensor, nn

from ffscil.backbones.loading import CPU
from ffscil.backbones.traceable import traceable
from ffscil.deploy.calibration_fitting import plain_features
from ffscil.deploy.model import Model
from ffscil.deploy.predict_onnx import GRAPH, METADATA_KEY, OnnxModel
from ffscil.errors import UserError
from ffscil.io.files import write_atomic
from ffscil.io.paths import package_dir
from ffscil.tensors import detached_on_device

SCRIPT = "predict_onnx.py"
# The script reads images and writes answers with ffscil's own code, so the two cannot come to differ.
SUPPORT_PACKAGE = "onnx_support"
SUPPORT_MODULES = (
    *("errors", "io/plain_text", "images/decoding", "images/formats", "images/listing"),
    *("deploy/answers", "deploy/confidence"),
)
TOLERANCE = 1e-3  # of the scores' size


class Scorer(nn.Module):
    """From pixels to the scores and, for a calibrated model, the likeness that decides `unknown`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.method = type(model.method)(model.method.settings, model.shape, traceable(model.backbone))
        self.is_never_held = torch.tensor([label in model.never_held for label in range(model.shape.class_count)])
        self.class_weights = torch.from_numpy(model.calibration.weights()) if model.calibration else None

    def forward(self, pixels: Tensor) -> list[Tensor]:
        images = pixels.permute(0, 3, 1, 2)
        scores = self.method.predict(self.model.state, images, self.model.latest)
        outputs = [scores.float().masked_fill(self.is_never_held, -math.inf)]
        if self.class_weights is not None:
            features = plain_features(self.method.backbone, images, self.model.shape.mirror)
            outputs.append((features @ self.class_weights.T).amax(1))
        return outputs


def write_onnx(model: Model, folder: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything in the exporter can import ONNX Runtime
    model = replace(model, compute=CPU, state=detached_on_device(model.state, CPU.device))
    pixels = _test_pictures(model.shape.image_side)
    expected = {"scores": model.pixel_scores(pixels).numpy()}
    if model.calibration:
        expected["likeness"] = model.calibration.likeness(model.pixel_features(pixels))
    try:
        program = _exported(Scorer(model), torch.from_numpy(pixels[:2]), list(expected))
    except Exception as error:  # the exporter raises many kinds
        raise _refusal(model, "its prediction takes steps that cannot be exported") from error
    DeduplicateHashedInitializersPass()(program.model)  # each pass through the backbone brought its own copy of it
    ClearMetadataAndDocStringPass()(program.model)  # they name each operation's source, by this machine's paths
    program.model.metadata_props[METADATA_KEY] = json.dumps(_about(model))
    program.save(folder / GRAPH)
    del program
    if not _answers_alike(folder / GRAPH, pixels, expected):
        raise _refusal(model, "the exported graph does not give the model's scores")
    _write_script(folder)


def _test_pictures(side: int) -> np.ndarray:
    """Blots of colour from coarse to fine, which differ more than noise does."""
    random = np.random.default_rng(0)
    blots = [random.integers(0, 256, (count, count, 3), np.uint8) for count in (1, 2, 4, 8, side)]
    return np.stack([np.asarray(Image.fromarray(one).resize((side, side))) for one in blots])


def _exported(scorer: Scorer, example: Tensor, outputs: list[str]) -> Any:
    with torch.no_grad(), _quietly():
        scorer(example)  # it fills the cache of resizing matrices, which must not keep the exporter's placeholders
        return torch.onnx.export(
            scorer.eval(),
            (example,),
            input_names=["pixels"],
            output_names=outputs,
            dynamic_shapes=({0: "images"},),
            dynamo=True,
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
            opset_version=op.version,
            optimize=False,  # ONNX Runtime does that when it loads the graph, and far faster
            verbose=False,
        )


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """The exporter lacks the sort that prompts are picked with. ONNX's TopK also keeps equal values in their order."""
    axis: Any = op.Constant(value_ints=[dim])
    count = op.Gather(op.Shape(values), axis)
    return op.TopK(values, count, axis=dim, largest=int(descending), sorted=1)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about torch's insides, and the graph is checked afterwards."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)


def _about(model: Model) -> dict[str, Any]:
    calibration = model.calibration
    return {
        "classes": model.classes,
        "image_side": model.shape.image_side,
        "pixel_range": model.pixel_range,
        "temperature": calibration.temperature if calibration else 1.0,
        "threshold": calibration.threshold() if calibration else None,
        "held_out": calibration.held_out if calibration else None,  # for the threshold of another share
    }


def _answers_alike(graph: Path, pixels: np.ndarray, expected: dict[str, np.ndarray]) -> bool:
    """At other batch sizes than the exporter saw."""
    try:
        runtime = OnnxModel(graph)
        batches = [runtime.outputs(pixels[:1]), runtime.outputs(pixels[1:])]
    except Exception:  # ONNX Runtime's errors share no class
        return False
    for name, values in expected.items():
        found = np.concatenate([batch[name] for batch in batches])
        size = np.abs(values[np.isfinite(values)]).max(initial=0)
        if found.shape != values.shape or not np.allclose(found, values, rtol=0, atol=TOLERANCE * size):
            return False
    return True


def _refusal(model: Model, cause: str) -> UserError:
    return UserError(
        f"{model.description.method} has no ONNX form: {cause}. Pack it without --onnx, or train a class-mean method "
        "such as fed-calib or fed-calib-lora."
    )


def _write_script(folder: Path) -> None:
    def copy(module: str, target: Path) -> None:
        source = (package_dir("ffscil") / f"{module}.py").read_text(encoding="utf-8")
        write_atomic(target, re.sub(r"^from ffscil(\.\w+)?\.", f"from {SUPPORT_PACKAGE}.", source, flags=re.M))

    support = folder / SUPPORT_PACKAGE
    support.mkdir()
    write_atomic(support / "__init__.py", f'"""The parts of ffscil that {SCRIPT} needs."""\n')
    for module in SUPPORT_MODULES:
        copy(module, support / f"{Path(module).name}.py")
    copy("deploy/predict_onnx", folder / SCRIPT)
