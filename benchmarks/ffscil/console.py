"""Messages for the person at the terminal. Standard output is kept for results."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
