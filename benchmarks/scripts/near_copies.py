"""Measure the search for near copies on a folder of different photos: `python near_copies.py DIR [DIR ...]`.

It prints how many photos are taken for copies of another, and how many resized or recompressed copies are found.
Every pair is compared, whereas a run compares only the images of one class.
"""

import tempfile
from argparse import ArgumentParser
from pathlib import Path

from PIL import Image

from ffscil.images.copies import near_pairs
from ffscil.images.listing import find_images
from ffscil.images.survey import Summary, survey

COPIES = [(1.0, 75), (0.75, 50), (0.5, 75), (0.3, 60)]  # each one's scale and JPEG quality
COPIED_PHOTOS = 300


def found_copies(photos: list[tuple[str, Summary]], scale: float, quality: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        copies = [str(Path(folder, f"{number}.jpg")) for number in range(len(photos))]
        for (path, _), copy in zip(photos, copies, strict=True):
            with Image.open(path) as image:
                size = round(image.width * scale), round(image.height * scale)
                image.convert("RGB").resize(size, Image.Resampling.LANCZOS).save(copy, quality=quality)
        return sum(bool(near_pairs([own, copy])) for (_, own), copy in zip(photos, survey(copies), strict=True))


def measure(folder: str, most: int) -> None:
    paths = find_images([folder])[0][:most]
    photos = list({one.key: (path, one) for path, one in zip(paths, survey(paths), strict=True) if one.key}.values())
    pairs = near_pairs([one for _, one in photos])
    print(f"{folder}: {len(photos):,} photos with different pixels, and {len(pairs)} pairs taken for copies")
    for one, other in pairs:
        print(f"  {photos[one][0]} = {photos[other][0]}")
    copied = photos[:: max(1, len(photos) // COPIED_PHOTOS)][:COPIED_PHOTOS]
    for scale, quality in COPIES:
        found = found_copies(copied, scale, quality)
        print(f"  copies at {scale:.0%} of the size and JPEG quality {quality}: {found} of {len(copied)} found")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="DIR")
    parser.add_argument("--most", type=int, default=5000, help="photos of each folder (default: %(default)s)")
    args = parser.parse_args()
    for folder in args.folders:
        measure(folder, args.most)


if __name__ == "__main__":
    main()
