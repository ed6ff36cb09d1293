"""`ffscil predict`. The paths are checked before torch is imported."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from tqdm import tqdm

from ffscil.cli.starting import import_networks
from ffscil.deploy.answers import answer_rows, has_class_named_unknown
from ffscil.deploy.calibration import REJECT_SHARE
from ffscil.deploy.opening import is_packed, load_model
from ffscil.errors import UserError, listing
from ffscil.images.decoding import UnreadableImage, decode
from ffscil.images.listing import find_images
from ffscil.io.console import say
from ffscil.io.plain_text import write_csv

if TYPE_CHECKING:
    from ffscil.deploy.model import Model


def predict(args: Namespace) -> None:
    is_packed(args.run_dir)
    unknown = args.unknown or args.reject is not None
    paths, skipped = find_images(args.images)
    import_networks()
    model = load_model(args.run_dir, device=args.device)
    if unknown:
        model.require_calibration()
        if has_class_named_unknown(model.classes):
            say("Warning: a class is itself named unknown. The added column `rejected` tells the two meanings apart.")
    if args.top and model.calibration is None:
        say(f"Warning: this model's confidences are not calibrated. {model.why_uncalibrated}")
    if args.skip_unreadable:
        paths, unreadable = _readable(paths, model)
        skipped = unreadable + skipped
    if skipped:
        say(f"Passed over {len(skipped)} of the files and folders:{listing(skipped)}")
    if not paths:
        raise UserError("None of the images can be read. Give whole image files.")
    try:
        with tqdm(paths, "Classifying", delay=5, leave=False, disable=None) as shown:
            answers = model.answers(
                shown,
                top=args.top or 1,
                unknown=unknown,
                reject_share=REJECT_SHARE if args.reject is None else args.reject,
                batch_size=args.batch_size,
            )
    except UnreadableImage as error:
        raise UserError(f"{error} --skip-unreadable goes on without such files.") from error
    write_csv(sys.stdout, answer_rows(paths, answers, model.classes, args.top, unknown))


def _readable(paths: list[str], model: Model) -> tuple[list[str], list[str]]:
    readable, unreadable = [], []
    for path in tqdm(paths, "Reading images", delay=5, leave=False, disable=None):
        try:
            decode(path, model.shape.image_side, model.pixel_range)
            readable.append(path)
        except UnreadableImage as error:
            unreadable.append(f"{path} (unreadable: {error.__cause__})")
    return readable, unreadable
