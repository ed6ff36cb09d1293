"""`ffscil data check`: what a run would see."""

from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tabulate import tabulate

from ffscil.cli.options import Commands, command, subcommands
from ffscil.errors import listing
from ffscil.images.cache import pixel_hash, printable
from ffscil.images.dataset import UNUSED, Dataset, LabelledImages, load_dataset, unreadable_images
from ffscil.io.files import atomic_file, require_writable
from ffscil.plan import parse_assignments, plan_run
from ffscil.protocol.sizes import chosen_split_remark, split_sizes
from ffscil.registry import MethodInfo

THUMBNAIL, PER_CLASS, CAPTION, ACROSS, MOST_CLASSES = 56, 4, 16, 5, 200


def _readable_rows(part: LabelledImages) -> tuple[np.ndarray, list[str]]:
    rows = np.flatnonzero(part.labels != UNUSED)
    problems = part.images.unreadable(rows)
    return np.setdiff1d(rows, list(problems)), list(problems.values())


def _duplicates(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> list[str]:
    """List the test images that the loader left out as copies, and any others with a training image's pixels."""
    train_images, test_images = dataset.train.images, dataset.test.images
    by_pixels = {pixel_hash(train_images.read(np.array([row]))): row for row in train.tolist()}
    twins = {row: by_pixels.get(pixel_hash(test_images.read(np.array([row])))) for row in test.tolist()}
    kept = [f"{train_images.name(twin)} = {test_images.name(row)}" for row, twin in twins.items() if twin is not None]
    return [*dataset.copied_tests, *kept]


def _copies(dataset: Dataset) -> list[str]:
    """List every image that is a copy of an earlier one, on whichever side of the split."""
    originals, images = [] if dataset.originals is None else dataset.originals.tolist(), dataset.train.images
    return [f"{images.name(first)} = {images.name(row)}" for row, first in enumerate(originals) if first != row]


def contact_sheet(dataset: Dataset, rows: np.ndarray) -> Image.Image:
    from matplotlib import font_manager  # its font has the letters that Pillow's own lacks

    names = dataset.class_names[:MOST_CLASSES]
    width, height = PER_CLASS * THUMBNAIL + 12, THUMBNAIL + CAPTION + 6
    sheet = Image.new("RGB", (min(ACROSS, len(names)) * width, -(-len(names) // ACROSS) * height), "white")
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12)
    for label, name in enumerate(names):
        left, top = label % ACROSS * width + 6, label // ACROSS * height + 2
        ImageDraw.Draw(sheet).text((left, top), name[:30], "black", font)
        shown = np.random.default_rng(0).permutation(rows[dataset.train.labels[rows] == label])[:PER_CLASS]
        for position, pixels in enumerate(dataset.train.images.read(shown)):
            sheet.paste(
                Image.fromarray(pixels).resize((THUMBNAIL, THUMBNAIL)), (left + position * THUMBNAIL, top + CAPTION)
            )
    return sheet


def check(args: Namespace) -> None:
    plan = plan_run(MethodInfo("check"), "laptop", args.dataset, parse_assignments(args.set))
    settings = plan.settings
    dataset = load_dataset(plan.dataset, args.folder, settings.data)
    (train, bad_train), (test, bad_test) = _readable_rows(dataset.train), _readable_rows(dataset.test)
    names, sizes = dataset.class_names, split_sizes(dataset, settings.split)
    counts = [
        np.bincount(part.labels[rows], minlength=len(names))
        for part, rows in ((dataset.train, train), (dataset.test, test))
    ]
    task_of = np.repeat(np.arange(len(sizes)), sizes)

    print(f"{len(names)} classes, {len(train)} training and {len(test)} test images\n")
    print(
        tabulate(zip(names, task_of, *counts, strict=False), ["Class", "Task", "Train", "Test"], disable_numparse=[0]),
        "\n",
    )
    totals = [np.bincount(task_of, count[: len(task_of)]).astype(int) for count in counts]
    print(tabulate(zip(range(len(sizes)), sizes, *totals, strict=True), ["Task", "Classes", "Train", "Test"]), "\n")
    warnings = [remark for remark in dataset.remarks if remark.startswith("Warning")]
    notes = [note for note in dataset.notes if not any(note in warning for warning in warnings)]
    for line in (*notes, *warnings, *chosen_split_remark(dataset, settings.split)):
        print(line)

    needed = np.where(task_of > 0, 1 if settings.shots == "all" else settings.shots, 1)
    short = [names[label] for label, least in enumerate(needed) if counts[0][label] < least or not counts[1][label]]
    for_training = "training" if settings.shots == "all" else f"{settings.shots} shots"
    findings = {
        "Skipped": dataset.skipped,
        f"Classes with too few images for {for_training} and a test": short,
        "Copies of other images": _copies(dataset),
        "Duplicates across train and test": _duplicates(dataset, train, test),
    }
    for title, items in findings.items():
        print(f"{title}: {len(items)}{printable(listing(items, len(items)))}")

    folder = args.out or Path("reports/local")
    require_writable(folder, "--out")
    with atomic_file(folder / "contact-sheet.png") as file:
        contact_sheet(dataset, train).save(file, "png")
    print(f"Contact sheet: {folder / 'contact-sheet.png'}")
    if bad_train or bad_test:
        raise unreadable_images(bad_train + bad_test)


def add_commands(commands: Commands) -> None:
    data = subcommands(commands, "data", "look at a data set")
    check_parser = command(data, "check", check, "show what a folder holds, and what is wrong with it", "--set --out")
    check_parser.add_argument("folder", metavar="DIR")
    check_parser.add_argument("--dataset", default="folder", help="see `ffscil list datasets` (default: %(default)s)")
