"""The `ffscil` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from ffscil.api import DEFAULT_RESULTS
from ffscil.errors import RunFailed, UserError
from ffscil.io import limits

DEFAULT_FOLDERS = (DEFAULT_RESULTS,)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _seeds(text: str) -> list[int]:
    if not all(name.isdecimal() for name in _names(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of seeds. Write whole numbers, such as 0,1,2")
    return list(dict.fromkeys(map(int, _names(text))))


def _shots(text: str) -> int | str:
    """The settings judge a word, so that --shots and --set accept the same ones."""
    try:
        return int(text)
    except ValueError:
        return text


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= limits.COUNT:
        raise argparse.ArgumentTypeError(f"'{text}' is not a count. Write a whole number from 1 to {limits.COUNT:,}")
    return int(text)


def _amount(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not an amount. Write a number, such as 2 or 0.5")
    return float(text)


def _path(text: str) -> Path:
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
    "--shots": {"type": _shots, "metavar": "K", "help": "images per novel class, or all (default: 5)"},
    "--seed": {"type": int, "metavar": "N", "help": "default: 0"},
    "--set": {"action": "append", "default": [], "metavar": "KEY=VALUE", "help": "change a setting; repeatable"},
    "--results": {
        "action": _ResultsFolders,
        "type": _path,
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
    "--methods": {"type": _names, "default": [], "metavar": "A,B", "help": "default: the experiment's"},
    "--seeds": {
        "type": _seeds,
        "default": [],
        "metavar": "0,1,2",
        "help": "default: the profile's; in a report, all that were run",
    },
    "--out": {"type": _path, "metavar": "DIR", "help": "default: a folder in reports/local"},
    "--reference": {"action": "store_true", "help": "add the reference runs that come with ffscil to your own"},
    "--ours": {"metavar": "METHOD", "help": "the last row, which Gap and the paired differences are measured from"},
    "--tuned": {
        "action": "append",
        "type": _path,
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
    "--cpus": {"type": _count, "metavar": "N", "help": "with --ray, the cores and threads of a run (default: 1)"},
    "--gpus": {"type": _amount, "metavar": "N", "help": "with --ray, a run's GPUs (default: 1 if there are any)"},
    "--memory": {"type": _amount, "metavar": "GB", "help": "with --ray, a run's memory (default: the profile's)"},
    "--wandb": {"action": "store_true", "help": "mirror to wandb, as WANDB=1 does"},
    "--batch-size": {
        "type": _count,
        "default": 32,
        "metavar": "N",
        "help": "it changes no answer (default: %(default)s)",
    },
    "--device": {"default": "auto", "help": "auto, cpu, cuda, cuda:N or mps"},
    "--trials": {"type": _count, "metavar": "N", "help": "at most this many (default: 8, or 4 with --few-shot)"},
    "--keys": {"type": _path, "metavar": "DIR", "help": "from `ffscil keys`; needed beyond loopback"},
    "--max-message": {
        "type": _amount,
        "default": 1000,
        "metavar": "MB",
        "help": "the largest message (default: %(default)s)",
    },
    "--entity": {"help": "the wandb user or team (default: your account's)"},
    "--experiment": {"default": "runs", "help": "the wandb group (default: %(default)s)"},
}
SCENARIO = "--profile --dataset --data --set --results --plugin"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ffscil", description="A benchmark for federated few-shot class-incremental learning."
    )
    parser.add_argument("--plugin", action="append", default=[], dest="first_plugins", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, handler: str, about: str, options: str, among: argparse._SubParsersAction = commands
    ) -> argparse.ArgumentParser:
        own = among.add_parser(name, help=about, description=about)
        own.set_defaults(handler=handler, all_results=DEFAULT_FOLDERS)
        for option in options.split():
            own.add_argument(option, **OPTIONS[option])
        return own

    listing = command("list", "listing.list_names", "list what is available", "--plugin")
    listing.add_argument("kind", choices=["methods", "datasets", "profiles", "experiments"])
    listing.add_argument("--long", action="store_true", help="with descriptions, as on a terminal")
    command(
        "run", "running.run", "train and evaluate one method", f"--method {SCENARIO} --shots --seed --tuned --wandb"
    )
    for own in (
        command(
            "sweep",
            "running.sweep",
            "make all runs of an experiment",
            f"{SCENARIO} --methods --seeds --reference --ours --tuned --dry-run --wandb --ray --cpus --gpus --memory",
        ),
        command(
            "report",
            "reports.report",
            "write an experiment's tables and figures",
            f"{SCENARIO} --methods --seeds --reference --ours --tuned --out --wrong-images --wandb",
        ),
    ):
        own.add_argument("experiment", help="a name from `ffscil list experiments`, or the path of a TOML file")
    command("export", "reports.export", "print every finished run's figures as CSV", "--results")
    predict = command(
        "predict", "predicting.predict", "classify images with a run or packed model", "--batch-size --device --plugin"
    )
    predict.add_argument("run_dir", type=_path, metavar="MODEL", help="a finished run's folder, or a packed model")
    predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="folders are searched recursively")
    predict.add_argument("--top", type=_count, metavar="K", help="the K likeliest classes, with their confidences")
    predict.add_argument("--unknown", action="store_true", help="answer `unknown` for an image unlike every class")
    predict.add_argument(
        "--reject",
        type=_amount,
        metavar="SHARE",
        help="--unknown, with this share of known images rejected (default: 0.05)",
    )
    predict.add_argument("--skip-unreadable", action="store_true", help="leave out damaged images, and name them")
    pack = command("pack", "packing.pack", "write a model as one folder that predicts anywhere", "--plugin")
    pack.add_argument("model", type=_path, metavar="MODEL", help="a finished run's folder, or a packed model")
    pack.add_argument("--out", type=_path, required=True, metavar="DIR", help="a new folder")
    pack.add_argument("--onnx", action="store_true", help="add a form for ONNX Runtime, which needs no torch")
    learn = command("learn", "learning.learn", "teach a model new classes from a few images", "--device --plugin")
    learn.add_argument("model", type=_path, metavar="MODEL", help="a finished run's folder, or a packed model")
    learn.add_argument(
        "images", type=_path, metavar="NEW_IMAGES", help="a folder of class folders, one class's folder, or a manifest"
    )
    learn.add_argument("--out", type=_path, required=True, metavar="DIR", help="a new folder, for the packed model")
    learn.add_argument("--name", metavar="CLASS", help="all the images are of this one class")
    learn.add_argument("--skip-unreadable", action="store_true", help="leave out damaged images, and name them")
    learn.add_argument("--encoding", default="", help="of a manifest that is not UTF-8, UTF-16 or Windows-1252")
    tune = command(
        "tune", "tuning.tune", "search a method's grid on the base-class stream", f"--method {SCENARIO} --trials"
    )
    tune.add_argument(
        "--few-shot", action="store_true", help="search only the few-shot settings, around the preset, on one base task"
    )
    tune.add_argument(
        "--start",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="with --few-shot: where a setting's search starts, in place of its preset",
    )
    tune.add_argument("--out", type=_path, metavar="FILE", help="for --tuned (default: a file in the results folder)")
    command("check", "checking.check", "hold a method to the contract, on a toy problem", "--method --plugin --set")
    command(
        "audit", "reports.audit", "show how much of each row comes from the evaluation", "--results --reference --out"
    )
    bench = command(
        "bench", "benchmark.bench", "time the tuned path against a plain one", "--json --methods --set --plugin"
    )
    bench.add_argument(
        "--workload",
        choices=["default", "crop", "paper"],
        default="default",
        help="crop: a prompt method's rounds under random crops, in fp32; paper: one client's rounds in that profile, "
        "for a GPU (default: whole runs under flips)",
    )
    fetch = command(
        "fetch",
        "machines.fetch",
        "gather the weights and data that runs need, for machines with no network",
        "--profile --dataset --data --set --plugin",
    )
    fetch.add_argument("--methods", type=_names, default=[], metavar="A,B", help="default: all")
    fetch.add_argument("--to", type=_path, required=True, metavar="DIR", help="the folder for FFSCIL_CACHE to name")
    command(
        "doctor", "machines.doctor", "check that runs will work on this machine", "--json --device --results --plugin"
    )
    onboard = command(
        "onboard", "ffscil.studies.onboarding.command.onboard", "admit a site's unlabelled records", "--set"
    )
    onboard.add_argument("bundle", type=_path, metavar="BUNDLE", help="from a run of the onboarding study")
    onboard.add_argument("records", type=_path, metavar="RECORDS.csv")
    onboard.add_argument("--out", type=_path, metavar="DIR", help="default: RECORDS-onboarded, beside the records")
    onboard.add_argument("--correct", action="store_true", help="undo a drift of the known classes, if one is found")
    serve = command(
        "serve",
        "sites.serve",
        "train one method with real sites, as their server",
        "--method --profile --set --results --plugin --shots --seed --tuned --keys --max-message",
    )
    serve.add_argument("--sites", metavar="A,B", help="their names (default: all that have a key in --keys)")
    serve.add_argument(
        "--address", default="127.0.0.1:9092", metavar="HOST:PORT", help="to listen on (default: %(default)s)"
    )
    serve.add_argument(
        "--classes",
        type=_path,
        metavar="FILE",
        help="one on each line, in order of arrival (default: the sites', sorted)",
    )
    serve.add_argument(
        "--deadline",
        type=_amount,
        default=600,
        metavar="SECONDS",
        help="for each answer of a site (default: %(default)s)",
    )
    site = command("site", "sites.site", "join a server with this site's own images", "--keys --max-message --plugin")
    site.add_argument(
        "--data", type=_path, required=True, metavar="DIR", help="class folders, an archive or a manifest"
    )
    site.add_argument("--server", default="127.0.0.1:9092", metavar="HOST:PORT", help="default: %(default)s")
    site.add_argument("--name", help="default: that of the key, or else of the --data folder")
    site.add_argument("--state", type=_path, metavar="DIR", help="for resuming (default: results/local/.sites/NAME)")
    site.add_argument("--methods", type=_names, default=[], metavar="A,B", help="refuse every other method")
    site.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="this site's device or weights, or a setting that the run must have",
    )
    site.add_argument("--stay", action="store_true", help="after the run, take part in the server's next ones")
    keys = commands.add_parser("keys", help="make keys for real sites").add_subparsers(required=True, metavar="COMMAND")
    server_keys = command("server", "sites.server_keys", "make the server's certificate and key", "", keys)
    server_keys.add_argument(
        "hosts", nargs="+", metavar="HOST", help="each name or IP address by which sites reach the server"
    )
    site_keys = command("site", "sites.site_keys", "make a site's pair of keys", "", keys)
    site_keys.add_argument("name", metavar="NAME")
    for own in (server_keys, site_keys):
        own.add_argument("--out", type=_path, required=True, metavar="DIR", help="the folder that --keys will name")
    data = commands.add_parser("data", help="look at a data set").add_subparsers(required=True, metavar="COMMAND")
    check = command(
        "check", "data_check.check", "show what a folder holds, and what is wrong with it", "--set --out", data
    )
    check.add_argument("folder", metavar="DIR")
    check.add_argument("--dataset", default="folder", help="see `ffscil list datasets` (default: %(default)s)")
    wandb = commands.add_parser("wandb", help="upload to wandb").add_subparsers(required=True, metavar="COMMAND")
    command("sync", "reports.sync", "upload finished runs", "--results --experiment", wandb)
    command("dashboard", "reports.dashboard", "save a workspace with the paper's panels", "--entity", wandb)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    args.wandb = getattr(args, "wandb", False) or os.environ.get("WANDB") == "1"
    module, _, function = args.handler.rpartition(".")
    module = module if "." in module else f"ffscil.cli.{module}"
    try:
        if function in ("tune", "doctor", "serve") and len(args.all_results) > 1:
            raise UserError(f"`ffscil {function}` works in one results folder. Give --results once.")
        import_module("ffscil.registry").load_plugins([*args.first_plugins, *getattr(args, "plugin", [])])
        code = getattr(import_module(module), function)(args) or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, RunFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except OSError as error:
        print(f"Error: {error}. Check the path, its permissions and the free disk space.", file=sys.stderr)
        return 2
    except MemoryError:
        print("Error: This machine has too little memory for these sizes. Lower them, or free some.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from the last finished round.", file=sys.stderr)
        return 130
