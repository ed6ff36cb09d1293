"""The largest input that is taken. Each limit lies well above real use, and docs/usage.md lists them."""

from ffscil.errors import UserError

MEGABYTE = 10**6

TOML_BYTES = 1 * MEGABYTE
TEXT_BYTES = 256 * MEGABYTE  # a CSV file or a list of images
TEXT_LINES = 5_000_000
CSV_COLUMNS = 20_000
CSV_CELLS = 50_000_000
CSV_CLASSES = 10_000  # in a table of features
GROUPED_RECORDS = 50_000  # that a joining site flags; grouping them takes quadratic time
NESTING = 20  # of TOML's lists, tables and dotted keys
TOML_WORD = 200  # characters of a number or a bare key

SEEDS = 500
LIST_ITEMS = 500  # of any other list, such as an experiment's variants
RUNS = 10_000  # of one sweep

COUNT = 1_000_000  # of images, classes and whatever has no limit of its own
ROUNDS = 10_000  # and epochs
STEPS = 100_000
CLIENTS = 10_000
SIDE = 2_048  # of an image, in pixels
WIDTH = 8_192  # of a layer, or of a batch that is generated
PARTS = 1_024  # of a model or a step: prompts, their tokens, blocks, ranks, heads and draws
GRID_SIDE = 100
SEED = 2**64
REAL = 1e37  # Adam's first step is ten times its rate, and must fit 32 bits


def require_at_most(count: int, limit: int, what: str, where: object, cure: str) -> None:
    if count > limit:
        raise UserError(f"{where} has {count:,} {what}, and the limit is {limit:,}. {cure}")
