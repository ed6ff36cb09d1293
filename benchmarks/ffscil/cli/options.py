"""The options that commands share, and how a module declares its commands."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ffscil.api import DEFAULT_RESULTS
from ffscil.errors import UserError
from ffscil.io import limits

Commands = argparse._SubParsersAction
Handler = Callable[[argparse.Namespace], int | None]  # it returns the exit code, or None for 0

DEFAULT_FOLDERS = (DEFAULT_RESULTS,)


def as_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def as_seeds(text: str) -> list[int]:
    if not all(name.isdecimal() for name in as_names(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of seeds. Write whole numbers, such as 0,1,2")
    return list(dict.fromkeys(map(int, as_names(text))))


def as_shots(text: str) -> int | str:
    """The settings judge a word, so that --shots and --set accept the same ones."""
    try:
        return int(text)
    except ValueError:
        return text


def as_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= limits.COUNT:
        raise argparse.ArgumentTypeError(f"'{text}' is not a count. Write a whole number from 1 to {limits.COUNT:,}")
    return int(text)


def as_amount(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not an amount. Write a number, such as 2 or 0.5")
    return float(text)


def as_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


class _ResultsFolders(argparse.Action):
    """`results` is the last folder given, which takes new runs. `all_results` holds each folder once, that one last."""

    def __call__(self, parser: object, args: argparse.Namespace, folder: Any, flag: str | None = None) -> None:
        earlier = [] if args.all_results is DEFAULT_FOLDERS else args.all_results
        args.all_results = [*(one for one in earlier if one.resolve() != folder.resolve()), folder]
        args.results = folder


OPTIONS: dict[str, dict[str, object]] = {
    "--method": {"required": True, "help": "see `ffscil list methods`"},
    "--profile": {
        "required": True,
        "help": "demo, laptop, desk (ViT-B/16 at 224 px, with laptop's data and rounds) or paper",
    },
    "--dataset": {"help": "see `ffscil list datasets` (default: the profile's)"},
    "--data": {"metavar": "DIR", "help": "the data set's folder or its parent (default: $FFSCIL_DATA, or the cache)"},
    "--shots": {"type": as_shots, "metavar": "K", "help": "images per novel class, or all (default: 5)"},
    "--all-images": {
        "action": "append_const",
        "dest": "set",
        "const": "all_images=true",
        "default": [],
        "help": "train a model to ship on all images, apart from a test split or at most 100 held out of each class",
    },
    "--seed": {"type": int, "metavar": "N", "help": "default: 0"},
    "--set": {"action": "append", "default": [], "metavar": "KEY=VALUE", "help": "change a setting; repeatable"},
    "--results": {
        "action": _ResultsFolders,
        "type": as_path,
        "default": DEFAULT_RESULTS,
        "metavar": "DIR",
        "help": "if repeated, all are read and new runs go to the last (default: %(default)s)",
    },
    "--plugin": {
        "action": "append",
        "default": [],
        "metavar": "FILE.py",
        "help": "load methods from a file; repeatable",
    },
    "--methods": {"type": as_names, "default": [], "metavar": "A,B", "help": "default: the experiment's"},
    "--seeds": {
        "type": as_seeds,
        "default": [],
        "metavar": "0,1,2",
        "help": "default: the profile's; in a report, all that were run",
    },
    "--out": {"type": as_path, "metavar": "DIR", "help": "default: a folder in reports/local"},
    "--reference": {"action": "store_true", "help": "add the reference runs that come with ffscil to your own"},
    "--ours": {"metavar": "METHOD", "help": "the last row, which Gap and the paired differences are measured from"},
    "--tuned": {
        "action": "append",
        "type": as_path,
        "default": [],
        "metavar": "FILE",
        "help": "use the settings that `ffscil tune` chose; repeatable",
    },
    "--dry-run": {
        "action": "store_true",
        "help": "check the runs, and list which are done and how long the rest may take",
    },
    "--wrong-images": {
        "action": "store_true",
        "help": "add a sheet of the test images that the best method got wrong; it needs the data",
    },
    "--json": {"action": "store_true", "help": "print JSON"},
    "--ray": {"metavar": "ADDRESS", "help": "run on Ray: `local` for this machine, or a cluster's HOST:PORT"},
    "--cpus": {"type": as_count, "metavar": "N", "help": "with --ray, the cores and threads of a run (default: 1)"},
    "--gpus": {"type": as_amount, "metavar": "N", "help": "with --ray, a run's GPUs (default: 1 if there are any)"},
    "--memory": {"type": as_amount, "metavar": "GB", "help": "with --ray, a run's memory (default: the profile's)"},
    "--wandb": {"action": "store_true", "help": "mirror to wandb, as WANDB=1 does"},
    "--batch-size": {
        "type": as_count,
        "default": 32,
        "metavar": "N",
        "help": "it changes no answer (default: %(default)s)",
    },
    "--device": {"default": "auto", "help": "auto, cpu, cuda, cuda:N or mps"},
    "--trials": {"type": as_count, "metavar": "N", "help": "at most this many (default: 8, or 4 with --few-shot)"},
    "--keys": {"type": as_path, "metavar": "DIR", "help": "from `ffscil keys`; needed beyond loopback"},
    "--max-message": {
        "type": as_amount,
        "default": 1000,
        "metavar": "MB",
        "help": "the largest message (default: %(default)s)",
    },
    "--entity": {"help": "the wandb user or team (default: your account's)"},
    "--experiment": {"default": "runs", "help": "the wandb group (default: %(default)s)"},
}
EXPERIMENT_HELP = "a name from `ffscil list experiments`, or the path of a TOML file"
SCENARIO = "--profile --dataset --data --set --results --plugin"


def command(among: Commands, name: str, handler: Handler, about: str, options: str = "") -> argparse.ArgumentParser:
    """Declare a command with these of the shared OPTIONS, and return its parser for any options of its own."""
    parser = among.add_parser(name, help=about, description=about)
    parser.set_defaults(handler=handler, all_results=DEFAULT_FOLDERS)
    for option in options.split():
        parser.add_argument(option, **OPTIONS[option])
    return parser


def subcommands(among: Commands, name: str, about: str) -> Commands:
    """Declare a command that only gathers others, as `keys` gathers `keys server` and `keys site`."""
    return among.add_parser(name, help=about).add_subparsers(required=True, metavar="COMMAND")


def require_one_results_folder(args: argparse.Namespace, name: str) -> None:
    if len(args.all_results) > 1:
        raise UserError(f"`ffscil {name}` works in one results folder. Give --results once.")
