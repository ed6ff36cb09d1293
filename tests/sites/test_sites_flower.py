"""Flower's Fleet API and client on loopback, with the sites in threads. `make sites-demo` has real processes."""

import itertools
import os
import shutil
import socket
import stat
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest
import torch

import site_lab
import toy
from ffscil.errors import UserError
from ffscil.runs.record import read_record
from ffscil.sites import client as client_module
from ffscil.sites import keys, messages
from ffscil.sites.client import Link, take_part
from ffscil.sites.flower import fleet as fleet_module
from ffscil.sites.flower import internals, node
from ffscil.sites.flower.contents import MOST_HTTP_BYTES
from ffscil.sites.flower.fleet import Fleet
from ffscil.sites.messages import Message
from ffscil.sites.names import Address, parse_address
from ffscil.sites.transport import Requester
from paths import ROOT
from released.commands import in_thread
from site_lab import HELD, Relay, SiteLab

ANY_PORT = Address("127.0.0.1", 0)
MEGABYTE = 10**6
PATIENCE = 120  # seconds; only a failing test waits so long


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(client_module, "LONGEST_PAUSE", 0.1)
    monkeypatch.setattr(node, "RETRY_PAUSE_SECONDS", 0.05)


@pytest.fixture(scope="module")
def key_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    keys.make_server_keys(folder, ["127.0.0.1"])
    for name in HELD:
        keys.make_site_key(folder, name)
    return folder


@contextmanager
def listening(key_dir, address=ANY_PORT, most_bytes=100 * MEGABYTE):
    fleet = Fleet(keys.known_sites(key_dir), most_bytes)
    with fleet.listening(address, keys.server_identity(key_dir)) as bound:
        yield fleet, bound


def link_of(name, key_dir, address, most_bytes=100 * MEGABYTE):
    return Link(address, keys.own_key(key_dir, name)[1], keys.trust_in_server(key_dir), most_bytes)


def joined(line):
    return node.connected(line.address, line.key, line.tls, line.most_bytes)


class Scripted:
    """A site that answers with `script(request)`."""

    name, stays = "a", False

    def __init__(self, script):
        self.script = script

    def answer(self, message):
        return Message(messages.Nothing()) if message.header.kind == "finish" else self.script(message)


def ask(fleet, tensors=None):
    return Requester(fleet, PATIENCE).ask(["a"], lambda *_: Message(messages.Nothing(), tensors or {}))


def finish(fleet, site):
    Requester(fleet, PATIENCE).ask(["a"], lambda *_: Message(messages.Finish()))
    site.result(PATIENCE)


def test_a_run_over_tls_with_a_killed_site_and_a_killed_server_equals_the_simulation(key_dir, tmp_path, capsys):
    lab = SiteLab(site_lab.write_sites(tmp_path / "data"), tmp_path)
    changes = {"split.few_shot_tasks": 1}

    def dying_once(address):
        client = lab.client("b")

        def answer(message, honest=client.answer):
            given = honest(message)
            if getattr(message.header, "exchange", None) == 1:
                raise toy.Killed
            return given

        client.answer = answer
        with pytest.raises(toy.Killed):
            take_part(client, link_of("b", key_dir, address))
        take_part(lab.client("b"), link_of("b", key_dir, address))

    with listening(key_dir) as (fleet, address):
        sites = [in_thread(take_part, lab.client(name), link_of(name, key_dir, address)) for name in "ac"]
        sites.append(in_thread(dying_once, address))

        def dying_send(name, message, send=fleet.send):
            if message.header.kind == "score":
                raise toy.Killed
            return send(name, message)

        fleet.send = dying_send
        with pytest.raises(toy.Killed):
            lab.serve("fed-dualp", fleet, PATIENCE, **changes)
    with listening(key_dir, address) as (fleet, _):
        real = lab.serve("fed-dualp", fleet, PATIENCE, **changes)
        assert [site.result(PATIENCE) for site in sites] == [None] * 3
    assert "Site b has joined again." in capsys.readouterr().err
    assert toy.outcome(real) == toy.outcome(lab.simulate("fed-dualp", **changes))
    assert not any("site" in note for note in read_record(real).notes)


def test_the_commands_run_on_loopback_without_keys(tmp_path, cli, monkeypatch):
    from ffscil.cli.main import main

    monkeypatch.chdir(tmp_path)
    data = site_lab.write_sites(tmp_path / "data", {"Plant A": range(6)})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    site = in_thread(main, ["site", "--data", str(data / "Plant A"), "--server", address, "--set", "device=cpu"])
    run = ["--method", "fed-ncm", "--profile", "demo", *toy.flags(toy.SETTINGS)]
    code, out, _ = cli("serve", "--sites", "Plant A", "--address", address, "--deadline", PATIENCE, *run)
    assert (code, site.result(PATIENCE)) == (0, 0)
    _, simulated, _ = cli("run", "--dataset", "sites", "--data", data, *run)
    assert out.splitlines()[:4] == simulated.splitlines()[:4]
    assert read_record(tmp_path / out.splitlines()[-1]).sessions[-1].total == [2] * 6


def test_an_unknown_site_is_refused(key_dir, tmp_path, capsys):
    keys.make_site_key(tmp_path, "a")  # a known name does not help
    shutil.copy(key_dir / keys.CERTIFICATE, tmp_path)
    with listening(key_dir) as (fleet, address):
        for key in (keys.own_key(tmp_path, None)[1], keys.key_from_name("a")):
            with pytest.raises(UserError, match="does not know this site"):
                take_part(Scripted(None), Link(address, key, keys.trust_in_server(tmp_path), MEGABYTE))
        assert not fleet.is_online("a")
    assert "Refused an unknown site at 127.0.0.1." in capsys.readouterr().err


def test_a_known_public_key_is_no_use_without_its_private_half(key_dir, monkeypatch):
    honest = internals.NodeAuthHttpInterceptor
    monkeypatch.setattr(internals, "NodeAuthHttpInterceptor", lambda _, public: honest(keys.key_from_name("a"), public))
    with listening(key_dir) as (fleet, address):
        with pytest.raises(UserError, match="refuses this site's signed time"):
            take_part(Scripted(None), link_of("a", key_dir, address))
        assert fleet.joins("a") == 0


@pytest.mark.parametrize("fault", ["another certificate", "another name"])
def test_a_site_refuses_a_server_that_is_not_the_one_in_its_certificate(key_dir, tmp_path, fault):
    keys.make_server_keys(tmp_path, ["127.0.0.1" if fault == "another certificate" else "fl.example.org"])
    shutil.copy(key_dir / "a.pub", tmp_path)
    trusted = keys.trust_in_server(key_dir if fault == "another certificate" else tmp_path)
    with listening(tmp_path) as (fleet, address):
        with pytest.raises(UserError, match=r"is not the one in this site's server\.crt"):
            take_part(Scripted(None), Link(address, keys.own_key(key_dir, "a")[1], trusted, MEGABYTE))
        assert fleet.joins("a") == 0


def test_keys_on_one_side_only_are_named_as_the_cause(key_dir):
    with listening(key_dir) as (_, address), pytest.raises(node.Unreachable, match="has --keys and this site has none"):
        joined(Link(address, keys.key_from_name("a"), None, MEGABYTE)).__enter__()
    plain = Fleet(keys.known_sites(key_dir), MEGABYTE)
    with plain.listening(ANY_PORT, None) as address, pytest.raises(UserError, match="does not use TLS"):
        take_part(Scripted(None), link_of("a", key_dir, address))


@pytest.mark.skipif(not keys.SOCKET_TABLES[0].exists(), reason="only Linux says who owns a socket")
def test_without_keys_another_user_of_the_machine_is_neither_server_nor_site(monkeypatch, capsys):
    def as_another_users(real):
        """The system's own table, in which every socket now has another owner."""
        rows = [line.split() for line in real.read_text().splitlines()]
        return "\n".join(" ".join([*row[:7], str(os.getuid() + 1), *row[8:]]) for row in rows)

    class Table:
        exists = staticmethod(lambda: True)
        read_text = staticmethod(lambda real=keys.SOCKET_TABLES[0]: as_another_users(real))

    key = keys.key_from_name("a")
    fleet = Fleet({"a": keys.public_bytes(key.public_key())}, MEGABYTE)
    with fleet.listening(ANY_PORT, None) as address:
        with joined(link := Link(address, key, None, MEGABYTE)):
            assert fleet.joins("a") == 1
        monkeypatch.setattr(keys, "SOCKET_TABLES", [Table])
        with pytest.raises(UserError, match="Another user of this machine listens"):
            take_part(Scripted(None), link)
        monkeypatch.setattr(node, "is_another_users", lambda port: False)
        with pytest.raises(UserError, match="does not know this site"):
            take_part(Scripted(None), link)
        assert fleet.joins("a") == 1
    assert "Refused another user of this machine as site a" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["serve", "--method", "fed-ncm", "--profile", "demo"], ["site", "--data", "none"]])
def test_a_system_that_hides_the_owners_of_sockets_needs_keys(cli, monkeypatch, tmp_path, words):
    monkeypatch.setattr(keys, "SOCKET_TABLES", [tmp_path / "absent"])
    code, _, err = cli(*words)
    assert code == 2 and "open to every user of this system" in err and "--keys" in err


def test_the_server_opens_one_port_with_the_fleet_api_alone_and_starts_no_process(key_dir):
    def ports():
        return {tuple(c.laddr) for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    before, children = ports(), psutil.Process().children()
    with listening(key_dir) as (_, address), joined(link_of("a", key_dir, address)):
        assert ports() - before == {("127.0.0.1", address.port)}
        assert set(psutil.Process().children()) <= set(children)
        headers = {"content-type": "application/protobuf"}
        client = httpx.Client(base_url=f"https://{address}", verify=keys.trust_in_server(key_dir), trust_env=False)
        with client:
            paths = ("/v1/control/start-run", "/v1/runtime/acquire-task", "/docs", "/v1/fleet/pull-messages")
            assert [client.post(path, headers=headers).status_code for path in paths] == [404, 404, 404, 401]
            oversized = headers | {"content-length": str(MOST_HTTP_BYTES + 1)}
        with keys.trust_in_server(key_dir).wrap_socket(
            socket.create_connection((address.host, address.port)), server_hostname=address.host
        ) as raw:
            head = "".join(f"{key}: {value}\r\n" for key, value in oversized.items())
            raw.sendall(f"POST /v1/fleet/push-object HTTP/1.1\r\nhost: x\r\n{head}\r\n".encode())
            assert raw.recv(12) == b"HTTP/1.1 413"  # before any of the body has been sent
    assert ports() <= before


def test_flowers_telemetry_update_check_and_installer_are_off_whatever_the_environment_says():
    check = (
        "import os, ffscil.sites.flower; from flwr.supercore import telemetry; "
        "print(telemetry.FLWR_TELEMETRY_ENABLED, os.environ['FLWR_DISABLE_UPDATE_CHECK'], "
        "os.environ['FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION'])"
    )
    bare = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")}
    done = subprocess.run([sys.executable, "-c", check], env=bare, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "1", "1"]


def test_tensors_of_every_type_and_of_many_chunks_arrive_whole_and_leave_nothing_behind(key_dir):
    tensors = {str(kind): torch.arange(6).to(kind) for kind in (torch.bfloat16, torch.float64, torch.bool, torch.int8)}
    tensors |= {"large": torch.randn(3 * MEGABYTE), "empty": torch.zeros(0, 3), "a/b: c": torch.tensor(1.5)}
    with listening(key_dir) as (fleet, address):
        site = in_thread(take_part, Scripted(lambda message: message), link_of("a", key_dir, address))
        echoed = ask(fleet, tensors).given["a"].tensors
        finish(fleet, site)
        assert len(fleet._state.object_store) == fleet._state.num_message_ins() == fleet._state.num_message_res() == 0
    assert echoed.keys() == tensors.keys()
    assert all(echoed[name].dtype == t.dtype and torch.equal(echoed[name], t) for name, t in tensors.items())


@pytest.mark.parametrize("make", [torch.randn, torch.zeros], ids=["plain", "of equal chunks, which travel once"])
def test_an_upload_over_the_limit_is_skipped(key_dir, make):
    uploads = iter([{"x": make(5 * MEGABYTE)}, {"x": torch.ones(1)}])
    with listening(key_dir, most_bytes=16 * MEGABYTE) as (fleet, address):
        client = Scripted(lambda _: Message(messages.Nothing(), next(uploads)))
        site = in_thread(take_part, client, link_of("a", key_dir, address))
        assert ask(fleet).missing == {"a": "its message is over the limit of 16 MB"}
        assert ask(fleet).given["a"].tensors == {"x": 1}
        finish(fleet, site)


def test_a_download_over_a_sites_limit_is_declined_and_one_over_the_servers_is_an_error(key_dir):
    with listening(key_dir, most_bytes=MEGABYTE) as (fleet, address):
        site = in_thread(take_part, Scripted(None), link_of("a", key_dir, address, most_bytes=10_000))
        assert ask(fleet, {"x": torch.randn(10_000)}).missing == {"a": "the message is over its size limit"}
        with pytest.raises(UserError, match="larger than --max-message"):
            ask(fleet, {"x": torch.zeros(MEGABYTE)})
        finish(fleet, site)


def test_a_late_answer_is_dropped_and_its_site_takes_part_again(key_dir):
    deadline_passed = threading.Event()

    def slow_echo(message):
        requester.deadline = 0
        deadline_passed.wait(PATIENCE)
        return message

    with listening(key_dir) as (fleet, address):
        site = in_thread(take_part, Scripted(slow_echo), link_of("a", key_dir, address))
        requester = Requester(fleet, PATIENCE)
        late = requester.ask(["a"], lambda *_: Message(messages.Nothing(), {"round": torch.tensor(1)}))
        assert late.missing == {"a": "it missed the deadline of 0 seconds"}
        deadline_passed.set()
        assert ask(fleet, {"round": torch.tensor(2)}).given["a"].tensors == {"round": 2}
        finish(fleet, site)


def test_a_second_process_takes_a_sites_place_only_when_the_first_is_silent(key_dir, monkeypatch):
    monkeypatch.setattr(client_module, "MOST_SECONDS_FOR_PLACE", 0.0)
    monkeypatch.setattr(fleet_module, "SILENT_SECONDS", PATIENCE)
    with listening(key_dir) as (fleet, address), joined(line := link_of("a", key_dir, address)):
        with pytest.raises(UserError, match="Another process is connected"):
            take_part(Scripted(None), line)
        monkeypatch.setattr(fleet_module, "SILENT_SECONDS", 0.0)
        with joined(line):
            assert fleet.joins("a") == 2


@contextmanager
def echo_through_relay(key_dir, **link):
    """The site negates the tensors, since pieces that the server has already would not travel."""
    echo = Scripted(lambda sent: Message(sent.header, {name: -tensor for name, tensor in sent.tensors.items()}))
    with listening(key_dir) as (fleet, address), Relay(address.port, **link) as relay:
        site = in_thread(take_part, echo, link_of("a", key_dir, Address(address.host, relay.port)))
        while not fleet.is_online("a"):
            assert not site.done()
            time.sleep(0.02)
        yield fleet, relay
        finish(fleet, site)


def test_a_piece_crosses_the_slowest_link_within_half_of_the_timeout():
    assert internals.PIECE_BYTES * 8 / 200_000 < node.TIMEOUT_SECONDS / 2


def test_a_message_that_takes_longer_than_the_timeout_and_the_deadline_arrives(key_dir, monkeypatch):
    monkeypatch.setattr(internals, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(node, "TIMEOUT_SECONDS", 2.0)
    sent = torch.randn(75_000)  # 3 seconds in each direction
    with echo_through_relay(key_dir, rate=100_000) as (fleet, relay):
        answers = Requester(fleet, deadline=4).ask(["a"], lambda *_: Message(messages.Nothing(), {"x": sent}))
    assert torch.equal(answers.given["a"].tensors["x"], -sent)
    assert min(relay.carried.values()) > 300_000


def test_a_broken_connection_costs_only_its_piece(key_dir):
    sent, cuts = torch.randn(2 * MEGABYTE), [3 * MEGABYTE, 7 * MEGABYTE]
    with echo_through_relay(key_dir, cuts={"up": cuts, "down": cuts}) as (fleet, relay):
        assert torch.equal(ask(fleet, {"x": sent}).given["a"].tensors["x"], -sent)
        assert fleet.joins("a") == 1
    assert relay.cuts == {"up": [], "down": []}
    assert all(8 * MEGABYTE < size < 8.2 * MEGABYTE + 2 * internals.PIECE_BYTES for size in relay.carried.values())


@pytest.mark.parametrize(("call", "lost"), [("PushMessages", 1), ("PushObject", 1), ("PushObject", 5)])
def test_an_upload_goes_on_when_only_the_servers_response_is_lost(key_dir, monkeypatch, call, lost):
    honest, calls = getattr(internals.FleetClient, call), itertools.count(1)

    def losing(self, request):
        response = honest(self, request)
        if next(calls) == lost:
            raise httpx.ReadError("lost")
        return response

    monkeypatch.setattr(internals.FleetClient, call, losing)
    with echo_through_relay(key_dir) as (fleet, _):
        assert ask(fleet, {"x": torch.ones(1)}).given["a"].tensors == {"x": -1}
        assert fleet.joins("a") == 1


@pytest.mark.parametrize(("scheme", "cause"), [("socks5", r"httpx\[socks\]"), ("socks4", "no proxy's address")])
def test_a_proxy_is_passed_over_on_loopback_and_named_where_it_cannot_be_used(key_dir, monkeypatch, scheme, cause):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "socksio", None)
    with listening(key_dir) as (fleet, address):
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{address}")
        with joined(link_of("a", key_dir, address)):
            assert fleet.is_online("a")
        monkeypatch.setattr(Address, "is_loopback", False)
        with pytest.raises(UserError, match=cause):
            take_part(Scripted(None), link_of("a", key_dir, address))


def test_a_demo_process_ends_when_its_parent_is_killed(tmp_path):
    script = (
        "import sys, time; from pathlib import Path; from sites_demo import Process; "
        "child = Process('reader', ['--plugin', sys.argv[1], 'list', 'methods'], Path(sys.argv[2])); "
        "child.wait_for('sleeping'); print(child._child.pid, flush=True); time.sleep(600)"
    )
    (plugin := tmp_path / "sleeper.py").write_text("import time; print('sleeping'); time.sleep(600)")
    command = [sys.executable, "-c", script, plugin, tmp_path / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT / "benchmarks" / "scripts") as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    give_up_at = time.monotonic() + PATIENCE
    with pytest.raises((psutil.NoSuchProcess, psutil.ZombieProcess)):
        while time.monotonic() < give_up_at:
            if child.status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(child.pid)
            time.sleep(0.02)


def test_keys_are_private_and_never_overwritten(tmp_path, cli):
    assert cli("keys", "server", "fl.example.org", "10.0.0.5", "--out", tmp_path)[0] == 0
    assert cli("keys", "site", "München", "--out", tmp_path)[1].strip() == str(tmp_path / "München.pub")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.key")} == {0o600}
    for words in (("site", "München"), ("server", "other"), ("site", "../up"), ("site", "server")):
        assert cli("keys", *words, "--out", tmp_path)[0] == 2
    assert cli("keys", "server", "host:9092", "--out", tmp_path / "new")[0] == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


SERVE = ("serve", "--method", "fed-ncm", "--profile", "demo")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (SERVE, "Name the sites"),
        ((*SERVE, "--sites", "a,A"), "named twice"),
        ((*SERVE, "--sites", "a", "--address", "a:b:c"), "no address"),
        ((*SERVE, "--sites", "a", "--deadline", "0"), "--deadline must be"),
        ((*SERVE, "--keys", "."), "has no site's public key"),
        (("site", "--data", "missing"), "does not exist"),
        (("site", "--data", ".", "--keys", "."), "ffscil keys site"),
        (("site", "--data", ".", "--name", "a", "--set", "privacy.delta=1e-6"), "alone protects nothing"),
        (("site", "--data", ".", "--max-message", "0"), "--max-message must be"),
    ],
)
def test_a_mistake_in_a_command_is_named(cli, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli(*words)
    assert (code, cause in err) == (2, True)


@pytest.mark.parametrize("address", ["0.0.0.0", "[::]:9092", "192.0.2.1:1", "https://fl.example.org/"])
def test_beyond_loopback_nothing_starts_without_keys(cli, tmp_path, monkeypatch, address):
    for name in ("create_server", "create_connection"):  # so that a broken guard reaches no network
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it opened a socket"))
    for words in ((*SERVE, "--sites", "a", "--address"), ("site", "--data", tmp_path, "--server")):
        code, _, err = cli(*words, address)
        assert (code, "needs TLS and the sites' keys" in err) == (2, True)


def test_addresses_are_read_as_people_write_them():
    written = ("localhost", " 127.0.0.1:80 ", "[::1]:80", "https://FL.example.org:80/")
    assert [str(parse_address(text, "--server")) for text in written] == [
        "localhost:9092",
        "127.0.0.1:80",
        "[::1]:80",
        "fl.example.org:80",
    ]


def test_without_flower_the_commands_name_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    for words in (SERVE, ("site", "--data", "."), ("keys", "site", "a", "--out", ".")):
        code, _, err = cli(*words)
        assert (code, "pip install 'ffscil[flower]'" in err) == (2, True)
