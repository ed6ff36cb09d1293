"""A sheet of the test images that a run got wrong. A record holds only their rows, so this needs the data."""

import io
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager  # its font has the letters that Pillow's own lacks
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from ffscil.errors import UserError
from ffscil.images.cache import printable
from ffscil.images.dataset import UNUSED, Dataset, ImageSource
from ffscil.io.console import counted
from ffscil.io.plain_text import write_csv
from ffscil.protocol.metrics import STRICT
from ffscil.reporting.render.delivery import SIGNATURE
from ffscil.reporting.render.document import Sheet
from ffscil.reporting.sources.entry import breakdown_of, test_images
from ffscil.reporting.sources.run_files import data_of
from ffscil.reporting.statistics.ranking import Candidate
from ffscil.runs.record import Record

PICTURE, LIST = FILES = "wrong-images.png", "wrong-images.csv"
MOST_SHOWN, ACROSS = 60, 6
SIDE, GAP, LINE = 160, 10, 16  # in pixels


class Mistake(NamedTuple):
    row: int
    file: str
    true: str
    answer: str


def _mistakes(record: Record, stored: Sequence[tuple[int, int]], dataset: Dataset) -> tuple[list[Mistake], ImageSource]:
    """List the mistakes, with the commonest pair of classes first, and give the images that they are among."""
    part = dataset.train if record.settings["tuning.enabled"] else dataset.test
    if any(row >= len(part.labels) or part.labels[row] == UNUSED for row, _ in stored):
        raise UserError(f"The record of {record.run} is damaged: it lists a wrong image that is no test image.")
    mistakes = [
        Mistake(row, printable(part.images.name(row)), dataset.class_names[part.labels[row]], answer_name)
        for row, answer_name in ((row, record.shape.class_names[answer]) for row, answer in stored)
    ]
    pairs = Counter((one.true, one.answer) for one in mistakes)
    return sorted(mistakes, key=lambda one: (-pairs[one.true, one.answer], one.true, one.answer)), part.images


def _fitted(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    """Shorten a text in the middle, since names often differ at either end."""
    text = " ".join(text.split())
    shown, keep = text, min(len(text) // 2, width // 4)
    while font.getlength(shown) > width and keep > 0:
        shown, keep = f"{text[:keep]}\N{HORIZONTAL ELLIPSIS}{text[-keep:]}", keep - 1
    return shown


def _drawn(mistakes: Sequence[Mistake], images: ImageSource, heading: str) -> bytes:
    width, height, top = SIDE + GAP, SIDE + 3 * LINE + GAP, LINE + 2 * GAP
    sheet = Image.new("RGB", (ACROSS * width + GAP, top + math.ceil(len(mistakes) / ACROSS) * height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12)
    pen.text((GAP, GAP), _fitted(heading, font, sheet.width - 2 * GAP), "black", font)
    for position, one in enumerate(mistakes):
        left, upper = GAP + position % ACROSS * width, top + position // ACROSS * height
        sheet.paste(Image.fromarray(images.read(np.array([one.row]))[0]).resize((SIDE, SIDE)), (left, upper))
        lines = [("true: ", one.true, "black"), ("answer: ", one.answer, "firebrick")]
        for line, (start, text, colour) in enumerate([*lines, ("", os.path.basename(one.file), "dimgray")]):
            text = start + _fitted(text, font, SIDE - int(font.getlength(start)))
            pen.text((left, upper + SIDE + 2 + line * LINE), text, colour, font)
    (signature := PngImagePlugin.PngInfo()).add_text("Software", SIGNATURE)
    sheet.save(content := io.BytesIO(), "png", pnginfo=signature)
    return content.getvalue()


def wrong_images(candidate: Candidate, data: str | None) -> Sheet:
    """Show the mistakes of the first seed that lists any. With none to show, the sheet has no files and says why."""
    records = list(candidate.entry.records.values())
    for record in records:
        if (breakdown := breakdown_of(record)) and breakdown.mistakes:
            break
    else:
        return Sheet(f"There is no sheet of wrong images: {_why_none(candidate, records)}")
    dataset = data_of(candidate.entry, record, data, "--wrong-images")
    mistakes, images = _mistakes(record, breakdown.mistakes, dataset)
    # Evenly spaced, so that each kind of mistake keeps its share of the sheet.
    shown = [mistakes[at] for at in np.linspace(0, len(mistakes) - 1, min(len(mistakes), MOST_SHOWN), dtype=int)]
    wrong = test_images(record) - sum(record.sessions[-1].protocols[STRICT].correct)
    caption = f"{candidate.name}, seed {record.seed}: {wrong:,} of {counted(test_images(record), 'test image')} wrong."
    if len(shown) < wrong:
        caption += f" The sheet shows {len(shown)} of them, and the CSV file lists {len(mistakes)}."
    write_csv(table := io.StringIO(), [("path", "class", "answer"), *(one[1:] for one in mistakes)])
    return Sheet(caption, {PICTURE: _drawn(shown, images, caption), LIST: table.getvalue().encode()})


def _why_none(candidate: Candidate, records: Sequence[Record]) -> str:
    if candidate.accuracy.mean == 100:
        return f"{candidate.name} got every test image right."
    if any(map(breakdown_of, records)):
        return f"the sites of {candidate.name}'s runs kept their test images to themselves, and sent only counts."
    return (
        f"an earlier ffscil made the runs of {candidate.name}, and did not list them. Repeat a run in another "
        "--results folder."
    )
