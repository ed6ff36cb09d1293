"""Measure how well a model learns a class from five photos.

    python benchmarks/scripts/measure_teaching.py CLASS_FOLDERS [OLD_CLASSES ...]

Each draw runs fed-calib on some classes, teaches it another class from 5 photos, and predicts with `unknown` on. All
remaining classes are the others. A class needs 35 images: its first 20 are for training, and the next 15 are tests.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import ffscil
from ffscil.backbones.loading import keep_on_disk
from ffscil.deploy.answers import UNKNOWN
from ffscil.deploy.confidence import calibration_error, probabilities
from ffscil.deploy.learning import learn
from ffscil.deploy.lessons import read_pixels
from ffscil.deploy.model import Model

DRAWS, LESSONS = 8, 2  # runs, and new classes that each run's model is taught one at a time
SHOTS, TRAINING, TESTS = 5, 20, 15
SIDE = 128

Files = dict[str, list[str]]


def trained(files: Files, scratch: Path) -> Model:
    for name, paths in files.items():
        for split, own in (("train", paths[:TRAINING]), ("test", paths[TRAINING:])):
            (scratch / "data" / split / name).mkdir(parents=True)
            for path in own:
                shutil.copy(path, scratch / "data" / split / name)
    run = ffscil.run("fed-calib", "laptop", dataset="folder", data=scratch / "data", results=scratch / "results")
    return ffscil.load_model(run)


def figures(model: Model, tests: dict[str, np.ndarray]) -> dict[str, float]:
    """Measure a model whose last class is the new one."""
    keep_on_disk(model.backbone, model.compute)  # every draw needs the same features
    calibration, classes = model.require_calibration(), model.classes
    pixels = np.concatenate(list(tests.values()))
    truth = np.repeat(list(tests), TESTS)
    is_known, is_new = np.isin(truth, classes), truth == classes[-1]
    answers = np.array(model.predict(pixels, unknown=True))
    likeness = calibration.likeness(model.pixel_features(pixels))
    scores, labels = model.scores(pixels[is_known]), np.array([classes.index(name) for name in truth[is_known]])
    return {
        "old right": (answers == truth)[is_known & ~is_new].mean(),
        "new right": (answers == truth)[is_new].mean(),
        "others rejected": (answers == UNKNOWN)[~is_known].mean(),
        "known rejected": (answers == UNKNOWN)[is_known].mean(),
        "ROC-AUC": roc_auc_score(is_known, likeness),
        "calibration error": calibration_error(calibration.confidences(scores), labels),
        "uncalibrated": calibration_error(probabilities(scores, 1), labels),
    }


def measure(files: Files, old_classes: int) -> list[dict[str, float]]:
    tests = read_pixels({name: paths[TRAINING:] for name, paths in files.items()}, SIDE, None)
    rows = []
    for draw in range(DRAWS):
        names = np.random.default_rng([old_classes, draw]).permutation(list(files)).tolist()
        with tempfile.TemporaryDirectory() as scratch:
            model = trained({name: files[name] for name in names[:old_classes]}, Path(scratch))
        keep_on_disk(model.backbone, model.compute)
        for name in names[old_classes : old_classes + LESSONS]:
            taught, _ = learn(model, read_pixels({name: files[name][:SHOTS]}, SIDE, None))
            rows.append(figures(taught, tests))
    return rows


def main(folder: str, *sizes: str) -> None:
    folders = sorted(path for path in Path(folder).iterdir() if path.is_dir())
    files = {one.name: sorted(map(str, one.iterdir()))[: TRAINING + TESTS] for one in folders}
    for size in sizes or ("5", "10"):
        rows = measure(files, int(size))
        columns = {key: 100 * np.array([row[key] for row in rows]) for key in rows[0]}
        cells = [f"{key} {values.mean():.1f} ± {values.std(ddof=1):.1f}" for key, values in columns.items()]
        print(f"{size} old classes: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
