"""Rebuilds cifar100.npz from the canonical class folders: `python -m ffscil.datasets.rebuild_cifar100_index DIR`."""

from argparse import ArgumentParser
from pathlib import Path

from ffscil.images.dataset import load_dataset
from ffscil.settings import DataSettings

from .cifar100 import INDEX_FILE
from .shared.canonical import index_of, write_index


def main(words: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the class folders on which the reference runs were made")
    parser.add_argument("--out", type=Path, default=INDEX_FILE, help="default: the shipped index")
    args = parser.parse_args(words)
    index = index_of(load_dataset("cifar100", args.folder, DataSettings(order="own")))
    write_index(index, args.out)
    print(f"Wrote {args.out}. Its fingerprint is {index.fingerprint}, which must be that of the reference records.")


if __name__ == "__main__":
    main()
