"""The commands for real sites. Names, settings and keys are checked before torch is imported."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from ffscil.api import DEFAULT_RESULTS
from ffscil.cli.arguments import print_run, run_plan
from ffscil.cli.options import (
    Commands,
    as_amount,
    as_names,
    as_path,
    command,
    require_one_results_folder,
    subcommands,
)
from ffscil.cli.starting import import_networks
from ffscil.errors import UserError
from ffscil.io import limits
from ffscil.io.console import say
from ffscil.io.locks import file_lock
from ffscil.io.paths import cache_dir, with_paths_hashed
from ffscil.plan import parse_assignments, with_dotted_keys
from ffscil.registry import find_method
from ffscil.sites.names import Address, numbered_sites, parse_address, read_class_list, site_name

MOST_DEADLINE_SECONDS = 10**7
MOST_MESSAGE_MEGABYTES = 100_000


def _require_flower() -> None:
    if find_spec("flwr") is None:
        raise UserError("Real sites need Flower, which is not installed. Run: pip install 'ffscil[flower]'")


def _most_bytes(args: Namespace) -> int:
    if not 0 < args.max_message <= MOST_MESSAGE_MEGABYTES:
        raise UserError(f"--max-message must be above 0 and at most {MOST_MESSAGE_MEGABYTES:,} megabytes.")
    return int(args.max_message * limits.MEGABYTE)


def _require_keys_where_needed(address: Address, keys: Path | None) -> None:
    """Go without keys only where both sides can tell that the other is the same user's."""
    from ffscil.sites.keys import SOCKET_TABLES

    if keys is not None or (address.is_loopback and any(table.exists() for table in SOCKET_TABLES)):
        return
    cause = "open to every user of this system" if address.is_loopback else "beyond loopback"
    raise UserError(
        f"{address} is {cause}, so it needs TLS and the sites' keys. Make them with `ffscil keys`, and give their "
        "folder as --keys. docs/sites.md has the steps."
    )


def _admitted(args: Namespace) -> dict[str, bytes]:
    """Return the public key of each site that the server admits, in client order."""
    from ffscil.sites import keys

    names = numbered_sites(name for name in (args.sites or "").split(",") if name.strip())
    if args.keys is None:
        if not names:
            raise UserError("Name the sites: give --keys DIR, or for a trial on this machine --sites A,B,C.")
        return {name: keys.public_bytes(keys.key_from_name(name).public_key()) for name in names}
    known = keys.known_sites(args.keys)
    if strangers := [name for name in names if name not in known]:
        raise UserError(f"--sites names {strangers[0]}, but {args.keys} has no {strangers[0]}.pub. Copy it there.")
    return {name: known[name] for name in names or known}


def serve(args: Namespace) -> None:
    require_one_results_folder(args, "serve")
    _require_flower()
    from ffscil.sites.keys import server_identity

    args.dataset = "sites"
    plan, address, most_bytes = run_plan(args), parse_address(args.address, "--address"), _most_bytes(args)
    if not 0 < args.deadline <= MOST_DEADLINE_SECONDS:
        raise UserError(f"--deadline must be above 0 and at most {MOST_DEADLINE_SECONDS:,} seconds.")
    _require_keys_where_needed(address, args.keys)
    admitted, tls = _admitted(args), server_identity(args.keys) if args.keys else None
    classes = read_class_list(args.classes, plan.settings.data.encoding) if args.classes else []
    import_networks()
    from ffscil.sites.flower.fleet import Fleet
    from ffscil.sites.server import SiteServer

    fleet = Fleet(admitted, most_bytes)
    service = SiteServer(plan, args.results, fleet, args.deadline, classes)
    with fleet.listening(address, tls) as bound:
        say(f"Listening on {bound}, " + ("with TLS and the sites' keys." if tls else "without TLS, for this machine."))
        directory = service.serve()
    print_run(plan, directory)


def site(args: Namespace) -> None:
    _require_flower()
    from ffscil.sites import keys

    address, most_bytes = parse_address(args.server, "--server"), _most_bytes(args)
    _require_keys_where_needed(address, args.keys)
    if not args.data.exists():
        raise UserError(f"The data {args.data} does not exist. Give --data this site's images, or their manifest.")
    name = site_name(args.name) if args.name else None
    if args.keys:
        (name, key), tls = keys.own_key(args.keys, name), keys.trust_in_server(args.keys)
    else:
        name = name or site_name(args.data.resolve().name if args.data.is_dir() else args.data.stem)
        key, tls = keys.key_from_name(name), None
    own_settings = with_dotted_keys(parse_assignments(args.set))
    with_paths_hashed(own_settings)  # it names a missing file now, and not when the server first calls
    methods = [find_method(method).info.name for method in args.methods]
    state = args.state or DEFAULT_RESULTS / ".sites" / name

    def refuse_second_process() -> None:
        raise UserError(f"Another process of this site is using {state}. Stop it, or give this one its own --name.")

    with file_lock(state / ".lock", refuse_second_process):
        import_networks()
        from ffscil.sites.client import Link, SiteClient, take_part
        from ffscil.sites.journal import LEDGER_DIR

        ledger_copy = cache_dir() / LEDGER_DIR  # so that another name or state folder forgets no spent privacy
        client = SiteClient(name, args.data, state, own_settings, methods, args.stay, ledger_copy)
        say(f"This site keeps its state in {state}, and its decoded images and their features in {cache_dir()}.")
        take_part(client, Link(address, key, tls, most_bytes))


def server_keys(args: Namespace) -> None:
    _require_flower()
    from ffscil.sites.keys import make_server_keys

    certificate = make_server_keys(args.out, [host for word in args.hosts for host in word.replace(",", " ").split()])
    say("Give each site a copy of this certificate, for its own folder of keys. The key beside it stays here.")
    print(certificate)


def site_keys(args: Namespace) -> None:
    _require_flower()
    from ffscil.sites.keys import make_site_key

    public_key = make_site_key(args.out, args.name)
    say("Send this public key to the server's operator, for their folder of keys. The key beside it stays here.")
    print(public_key)


def add_commands(commands: Commands) -> None:
    serve_parser = command(
        commands,
        "serve",
        serve,
        "train one method with real sites, as their server",
        "--method --profile --set --results --plugin --shots --all-images --seed --tuned --keys --max-message",
    )
    serve_parser.add_argument("--sites", metavar="A,B", help="their names (default: all that have a key in --keys)")
    serve_parser.add_argument(
        "--address", default="127.0.0.1:9092", metavar="HOST:PORT", help="to listen on (default: %(default)s)"
    )
    serve_parser.add_argument(
        "--classes",
        type=as_path,
        metavar="FILE",
        help="one on each line, in order of arrival (default: the sites', sorted)",
    )
    serve_parser.add_argument(
        "--deadline",
        type=as_amount,
        default=600,
        metavar="SECONDS",
        help="for each answer of a site; it starts anew while a large message moves (default: %(default)s)",
    )
    site_parser = command(
        commands, "site", site, "join a server with this site's own images", "--keys --max-message --plugin"
    )
    site_parser.add_argument(
        "--data", type=as_path, required=True, metavar="DIR", help="class folders, an archive or a manifest"
    )
    site_parser.add_argument("--server", default="127.0.0.1:9092", metavar="HOST:PORT", help="default: %(default)s")
    site_parser.add_argument("--name", help="default: that of the key, or else of the --data folder")
    site_parser.add_argument(
        "--state",
        type=as_path,
        metavar="DIR",
        help="for resuming, and for counting spent privacy (default: results/local/.sites/NAME)",
    )
    site_parser.add_argument(
        "--methods",
        type=as_names,
        default=[],
        metavar="A,B",
        help="refuse every other method; one that reveals images, such as lga, runs only if it is named here",
    )
    site_parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="this site's device or weights, a setting that the run must have, or a bound on privacy.epsilon",
    )
    site_parser.add_argument("--stay", action="store_true", help="after the run, take part in the server's next ones")
    keys = subcommands(commands, "keys", "make keys for real sites")
    server_keys_parser = command(keys, "server", server_keys, "make the server's certificate and key")
    server_keys_parser.add_argument(
        "hosts", nargs="+", metavar="HOST", help="each name or IP address by which sites reach the server"
    )
    site_keys_parser = command(keys, "site", site_keys, "make a site's pair of keys")
    site_keys_parser.add_argument("name", metavar="NAME")
    for own in (server_keys_parser, site_keys_parser):
        own.add_argument("--out", type=as_path, required=True, metavar="DIR", help="the folder that --keys will name")
