"""With the real client, against a stand-in for the service on loopback."""

import csv
import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from ffscil.cli.runs import execute
from ffscil.federation.checkpoint import Checkpoint
from ffscil.protocol.metrics import SESSION_METRICS
from ffscil.reporting.sources.collect import collect
from ffscil.reporting.sources.entry import total_bytes
from ffscil.runs.identity import RunBusy
from ffscil.runs.record import read_record
from ffscil.runs.results import read_records
from ffscil.sweeps.experiment import Request, load_experiment
from ffscil.tracking import project
from ffscil.tracking.content import curve_id, events
from ffscil.tracking.tracker import Tracker
from reports import plan
from wandb_service import IDENTITY_TOKEN, KEY, Service

BLOCK, HEADER = 32_768, 7


@pytest.fixture
def service(monkeypatch, tmp_path_factory):
    """Every address that the client has a default for is the stand-in's, and it sees no login but the test's."""
    service, home = Service(), tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(name, service.url)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "HOME"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("NETRC", str(home / "netrc"))
    monkeypatch.setenv("WANDB_CREDENTIALS_FILE", str(home / "credentials.json"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(tempfile, "tempdir", str(home))  # the client makes a folder there for each run that it lists
    monkeypatch.setattr(project, "CONFIRMATION_WAITS", [0])
    monkeypatch.setattr(project, "RETRIES", 1)
    yield service
    wandb.teardown()
    wandb.sdk.lib.wbauth.unauthenticate_session(update_settings=False)
    service.stop()
    assert not service.unknown


@pytest.fixture
def made_up(fake, tmp_path):
    """Store runs of one method in tmp_path. Each has its own accuracies, and is newer than the last."""
    clock = itertools.count(1000)

    def stored(method, seeds=(0,), **settings):
        records = []
        for seed in seeds:
            number = next(clock)
            row = [90 - number % 40 - 3 * session for session in range(9)]
            changes = {"run": f"{method}_{number}", "finished": str(number)}
            records.append(fake(plan(method, seed, **settings), row, [value + 1 for value in row], **changes))
            store(records[-1], tmp_path)
        return records

    return stored


@pytest.fixture
def three(made_up):
    """Three seeds of one row, in tmp_path."""
    return made_up("fed-ncm", range(3))


def store(record, results):
    (results / record.run).mkdir(parents=True, exist_ok=True)
    (results / record.run / "record.json").write_text(record.model_dump_json())


def computed_again(record):
    """As on a GPU, where the same run can end with other figures."""
    again = record.model_copy(deep=True, update={"finished": "2999" + record.finished[4:]})
    again.sessions[-1].protocols["strict"].correct[:4] = [0] * 4
    assert again.row("strict") != record.row("strict")
    return again


def figures(rows):
    return [{key: value for key, value in row.items() if key[0] != "_" and key != "checksum"} for row in rows]


def assert_holds_each_row_once(run, record):
    assert figures(run.rows) == list(events(record))
    assert [row["_step"] for row in run.rows] == list(range(len(run.rows)))


def named(service, name):
    return [run for run in service.runs.values() if run.fields["displayName"] == name]


class Dashboard:
    """What the saved view shows of what the service was sent, worked out from the view's own specification."""

    def __init__(self, service, cli):
        code, _, err = cli("wandb", "dashboard")
        assert code == 0, err
        (view,) = service.views.values()
        spec = json.loads(view["spec"])["section"]
        (runset,) = spec["runSets"]
        assert spec["settings"]["useRunsTableGroupingInPanels"] and not spec["settings"]["smoothingActive"]
        self.panels = [panel for section in spec["panelBankConfig"]["sections"] for panel in section["panels"]]
        self.most = spec["settings"]["maxRuns"]
        self.groups = {}
        for run in service.runs.values():
            if all(self.passes(run, rule) for rule in runset["filters"]["filters"]):
                self.groups.setdefault(tuple(self.value(run, key) for key in runset["grouping"]), []).append(run)

    @staticmethod
    def value(run, key):
        assert key["section"] == "config"
        return run.config.get(key["name"].removesuffix(".value"))

    def passes(self, run, rule):
        assert rule["op"] == "IN"
        return self.value(run, rule["key"]) in rule["value"]

    def group_of(self, name):
        (group,) = [runs for runs in self.groups.values() if any(run.fields["displayName"] == name for run in runs)]
        return group

    def panel(self, metric):
        (config,) = [panel["config"] for panel in self.panels if panel["config"].get("metrics") == [metric]]
        assert config["groupAgg"] == "mean" and len(self.groups) <= min(self.most, config["limit"])
        return config

    def curve(self, name, metric):
        """The line that the named run is part of."""
        axis, points = self.panel(metric)["xAxis"], {}
        for row in (row for run in self.group_of(name) for row in run.rows if metric in row):
            points.setdefault(row[axis], []).append(row[metric])
        return [fmean(points[x]) for x in sorted(points)]

    def bar(self, name, metric):
        assert len(self.groups) <= self.panel(metric)["barLimit"]
        return fmean(run.summary[metric] for run in self.group_of(name))

    def assert_shows(self, records):
        """As the mean of just these records."""
        name = records[0].run
        assert sorted(run.fields["displayName"] for run in self.group_of(name)) == sorted(r.run for r in records)
        for protocol in records[0].sessions[0].protocols:
            for metric in (*SESSION_METRICS, "novel_loss", *(["routing"] if protocol != "task-given" else [])):
                means = [fmean(seeds) for seeds in zip(*(r.row(protocol, metric) for r in records), strict=True)]
                assert self.curve(name, f"{protocol}/{metric}") == pytest.approx(means)
            average = fmean(fmean(record.row(protocol)) for record in records)
            assert self.bar(name, f"avg/{protocol}/accuracy") == pytest.approx(average)
        assert self.curve(name, "traffic/total")[-1] == pytest.approx(fmean(map(total_bytes, records)))


def entries(experiment, profile, records, overrides=None):
    request = Request(experiment, load_experiment(experiment), profile, overrides=overrides or {})
    return [list(entry.records.values()) for entry in collect(request, records, {})[0] if entry.records]


def test_every_curve_equals_the_local_reports(service, cli, tmp_path, made_up):
    records = [*made_up("uopp", range(3)), *made_up("uopp", range(2), **{"method.base_rate": 0.123})]
    for part in ("rectify", "static_prototypes", "linear_head"):
        records += made_up("uopp", **{f"method.{part}": False})
    for method, shots in itertools.product(["uopp", "fed-ncm"], [1, 3, 7]):
        records += made_up(method, shots=shots)
    assert cli("wandb", "sync", "--results", tmp_path)[0] == 0
    dashboard = Dashboard(service, cli)
    rows = [row for name in ("table1", "ablation", "shots") for row in entries(name, "laptop", records)]
    rows += entries("table1", "laptop", records, {"method.base_rate": 0.123})[-1:]  # it differs in that alone
    assert len({row[0].run for row in rows}) == 11 and len(dashboard.groups) > 10  # wandb's default shows 10
    for row in rows:
        dashboard.assert_shows(row)

    (tmp_path / "plain.toml").write_text('methods = ["uopp"]')
    words = ["--profile", "laptop", "--results", tmp_path, "--out", tmp_path / "out"]
    assert cli("report", tmp_path / "plain.toml", *words)[0] == 0
    printed = next(r for r in csv.DictReader((tmp_path / "out/accuracy_strict.csv").open()) if r["Method"] == "UOPP")
    (name,) = [row[0].run for row in entries("table1", "laptop", records) if row[0].method == "uopp"]
    curve = [f"{figure:.2f}" for figure in dashboard.curve(name, "strict/accuracy")]
    assert curve == [printed[str(session)] for session in range(9)]
    assert f"{dashboard.bar(name, 'avg/strict/accuracy'):.2f}" == printed["Avg"]


def test_a_curve_joins_seeds_and_nothing_else(three):
    first = three[0]

    def changed(**fields):
        return curve_id(first.model_copy(update=fields))

    def with_setting(key, value):
        return changed(settings=first.settings | {key: value})

    alike = [
        *map(curve_id, three),
        with_setting("device", "cuda"),
        with_setting("shots", 5.0),
        changed(variant={"a": 1}),
    ]
    assert set(alike) == {curve_id(first)}
    others = [
        *(changed(**{field: "other"}) for field in ("method", "profile", "dataset", "data_fingerprint")),
        changed(method_version=99),
        *(changed(provenance=first.provenance | {key: "other"}) for key in ("weights_hash", "plugin_source")),
        *(with_setting(key, 1) for key in ("shots", "federation.rounds", "federation.dropout", "method.new")),
    ]
    assert len({*others, curve_id(first)}) == len(others) + 1


def test_a_resumed_run_continues_its_wandb_run_and_counts_only_when_finished(service, lab, cli, tmp_path, monkeypatch):
    commit = Checkpoint.commit

    def interrupted(self, state, task, phase):
        if task == 2:
            raise KeyboardInterrupt
        commit(self, state, task, phase)

    other_seed = lab.trace("uopp", seed=1).record
    Tracker(tmp_path, "runs").log_record(other_seed)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "commit", interrupted)
        assert cli(*lab.command("uopp", tmp_path), "--wandb")[0] == 130
    _, run = service.runs.values()
    early = len(run.rows)
    assert run.state == "failed"
    Dashboard(service, cli).assert_shows([other_seed])

    run.state = "running"  # as after a kill
    log, steps = wandb.Run.log, []

    def noting_steps(self, row, step, commit):
        steps.append(step)
        log(self, row, step, commit)

    monkeypatch.setattr(wandb.Run, "log", noting_steps)
    assert cli(*lab.command("uopp", tmp_path), "--wandb")[0] == 0
    (record,) = read_records(tmp_path)
    assert len(service.runs) == 2 and 0 < early < len(run.rows) and run.state == "finished"
    assert_holds_each_row_once(run, record)
    assert steps == list(range(early, len(run.rows)))  # the client would drop earlier ones, with a warning each
    assert (run.fields["jobType"], run.config["federation/clients"]) == ("uopp", 4)
    assert [row["round"] for row in run.rows if "loss/total" in row] == [1, 2, 3, 4, 5, 6, 7]
    dashboard = Dashboard(service, cli)
    dashboard.assert_shows([record, other_seed])
    lines = [panel["config"] for panel in dashboard.panels if "xAxis" in panel["config"]]
    assert all(any({line["xAxis"], *line["metrics"]} <= row.keys() for row in run.rows) for line in lines)


def test_a_repeated_sync_sends_nothing_and_a_deleted_run_gets_a_new_id(service, cli, tmp_path, three):
    assert "sent to wandb: 3. Already there: 0" in cli("wandb", "sync", "--results", tmp_path)[2]
    service.requests.clear()
    assert "sent to wandb: 0. Already there: 3" in cli("wandb", "sync", "--results", tmp_path)[2]
    assert not {"UpsertBucket", "file_stream"} & set(service.requests)

    service.delete(*named(service, three[0].run))
    assert "sent to wandb: 1. Already there: 2" in cli("wandb", "sync", "--results", tmp_path)[2]
    for record in three:
        assert_holds_each_row_once(*named(service, record.run), record)
    Dashboard(service, cli).assert_shows(three)


def test_a_run_that_is_deleted_while_it_trains_is_sent_again(service, lab, tmp_path):
    run, tracker = lab.prepare("fed-ncm", tmp_path), Tracker(tmp_path, "runs")
    log = tracker.log

    def log_and_delete(history):
        log(history)
        for stored in list(service.runs.values()):
            service.delete(stored)

    tracker.log = log_and_delete
    record = read_record(execute(run, True, tracker))
    assert len(service.deleted) == 1 and not tracker.failed
    assert_holds_each_row_once(*service.runs.values(), record)


def test_a_shared_run_belongs_to_all_its_experiments(service, lab, cli, tmp_path):
    assert cli("sweep", *lab.experiment("table1", tmp_path, "--methods", "fed-ncm", "--wandb"))[0] == 0
    (run,) = service.runs.values()
    run.fields["tags"].append("starred")  # by hand, on the service
    assert cli("sweep", *lab.experiment("ablation", tmp_path, "--methods", "fed-ncm", "--wandb"))[0] == 0
    assert cli("wandb", "sync", "--results", tmp_path, "--experiment", "x" * 70)[0] == 0
    assert "Already there: 1" in cli("wandb", "sync", "--results", tmp_path)[2]
    assert list(service.runs.values()) == [run] and run.fields["groupName"] == "table1"
    assert run.tags == ["ablation", "starred", "table1", "x" * 64]
    assert run.config["experiments"] == ["ablation", "table1", "x" * 70]
    assert_holds_each_row_once(run, *read_records(tmp_path))
    Dashboard(service, cli).assert_shows(read_records(tmp_path))


@pytest.mark.parametrize("suffix", ["", "-under-another-identity"])
def test_a_run_computed_again_replaces_its_curves(service, cli, tmp_path, three, suffix):
    assert cli("wandb", "sync", "--results", tmp_path, "--experiment", "first")[0] == 0
    (old,) = named(service, three[0].run)
    again = computed_again(three[0]).model_copy(update={"run": three[0].run + suffix})
    store(again, tmp_path / "later")
    for sent in (1, 0):
        err = cli("wandb", "sync", "--results", tmp_path / "later", "--results", tmp_path)[2]
        assert f"sent to wandb: {sent}. Already there: {3 - sent}" in err
    Dashboard(service, cli).assert_shows([again, *three[1:]])
    assert_holds_each_row_once(old, three[0])
    assert old.config["status"] == "replaced" and named(service, again.run)[-1].tags == ["first"]


def test_a_run_on_other_weights_of_the_same_name_is_another_curve(service, cli, tmp_path, three):
    other = computed_again(three[0]).model_copy(update={"provenance": three[0].provenance | {"weights_hash": "new"}})
    for record in (*three, other):
        Tracker(tmp_path, "runs").log_record(record)
    assert sorted(map(len, Dashboard(service, cli).groups.values())) == [1, 3]


def test_a_run_trained_again_from_nothing_counts_once(service, lab, cli, tmp_path):
    for _ in range(2):
        shutil.rmtree(tmp_path)
        assert cli(*lab.command("fed-ncm", tmp_path), "--wandb")[0] == 0
    Dashboard(service, cli).assert_shows(read_records(tmp_path))


def test_a_second_sweep_leaves_a_live_run_alone(service, lab, tmp_path):
    run, first = lab.prepare("fed-ncm", tmp_path), Tracker(tmp_path, "table1")
    log, waiting = first.log, []

    def log_and_start_others(history):
        log(history)
        if not waiting:
            (live,) = service.runs.values()
            with pytest.raises(RunBusy):
                execute(run, False, Tracker(tmp_path, "impatient"))
            Tracker(tmp_path / "elsewhere", "elsewhere").log_record(lab.trace("fed-ncm").record)
            assert (live.state, live.tags, live.config["status"]) == ("running", ["table1"], "unfinished")
            waiting.append(pool.submit(execute, run, True, Tracker(tmp_path, "patient")))

    first.log = log_and_start_others
    with ThreadPoolExecutor(1) as pool:
        record = read_record(execute(run, True, first))
    assert waiting[0].result() == run.directory
    (counted,) = [one for one in service.runs.values() if one.config["status"] != "replaced"]
    assert counted.state == "finished" and counted.tags == ["elsewhere", "patient", "table1"]
    assert_holds_each_row_once(counted, record)


def test_one_refused_run_does_not_stop_the_others(service, cli, tmp_path, three):
    first = min(three, key=lambda record: record.finished)
    service.refused_names.add(first.run)
    code, _, err = cli("wandb", "sync", "--results", tmp_path)
    assert code == 2 and "1 of 3 runs did not reach" in err and first.run in err and "permission denied" in err
    Dashboard(service, cli).assert_shows([record for record in three if record is not first])


def test_refused_rows_are_not_called_sent(service, cli, tmp_path, made_up):
    (record,) = made_up("fed-ncm")
    service.refuses_rows = True
    code, _, err = cli("wandb", "sync", "--results", tmp_path)
    assert code == 2 and "does not show all that was sent" in err
    service.refuses_rows = False
    assert cli("wandb", "sync", "--results", tmp_path)[0] == 0
    Dashboard(service, cli).assert_shows([record])


@pytest.mark.parametrize("fault", ["no account", "refused login", "init", "log"])
def test_runs_go_on_after_one_warning(service, lab, cli, tmp_path, monkeypatch, fault):
    def fail(*_, **__):
        raise ConnectionError("no network")

    if fault == "no account":
        monkeypatch.delenv("WANDB_API_KEY")
    elif fault == "refused login":
        service.refuses_all = True
    else:
        monkeypatch.setattr(wandb.Run if fault == "log" else wandb, fault, fail)
    code, out, err = cli("sweep", *lab.experiment("table1", tmp_path, "--methods", "fed-ncm,teen", "--wandb"))
    assert code == 0 and len(out.splitlines()) == 2 and err.count("going on without wandb") == 1
    assert ("no account" in err) == (fault == "no account")
    assert all(run.config["status"] == "unfinished" for run in service.runs.values())
    code, _, err = cli("wandb", "sync", "--results", tmp_path)
    assert code == 2 and "2 of 2 runs did not reach" in err


def test_wandb_is_tried_again_some_time_after_an_outage(service, tmp_path, three):
    tracker = Tracker(tmp_path, "runs")
    service.refuses_all = True
    tracker.log_record(three[0])
    service.refuses_all = False
    tracker.log_record(three[1])
    tracker._paused_until = 0
    tracker.log_record(three[2])
    assert [run.fields["displayName"] for run in service.runs.values()] == [three[2].run]


@pytest.mark.parametrize("login", ["netrc with a port", "identity token"])
def test_any_login_that_wandb_accepts(service, cli, tmp_path, made_up, monkeypatch, login):
    (record,) = made_up("fed-ncm")
    monkeypatch.delenv("WANDB_API_KEY")
    if login == "identity token":
        (tmp_path / "token").write_text(IDENTITY_TOKEN)
        monkeypatch.setenv("WANDB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    else:
        machine = service.url.removeprefix("http://")
        Path(os.environ["NETRC"]).write_text(f"machine {machine}\n  login user\n  password {KEY}\n")
    assert cli("wandb", "sync", "--results", tmp_path)[0] == 0
    (run,) = service.runs.values()
    assert_holds_each_row_once(run, record)
    assert str(tmp_path) not in json.dumps(run.fields) and "wandb-metadata.json" not in run.files


EXPERIMENT = """
methods = ["fed-ncm"]
variants = [{name = "five"}, {name = "one", settings = {shots = 1}}]
outputs = [
    {name = "novel", kind = "sessions", title = "Novel classes", metrics = ["novel"]},
    {name = "curves", kind = "curves", title = "Curves", variants = ["five"]},
]
"""


def test_the_workspace_shows_each_reports_tables_and_figures_in_one_view(service, cli, tmp_path, three, made_up):
    def report(name):
        (tmp_path / f"{name}.toml").write_text(EXPERIMENT)
        words = ["--profile", "laptop", "--results", tmp_path, "--out", tmp_path / name, "--wandb"]
        code, _, err = cli("report", tmp_path / f"{name}.toml", *words)
        assert code == 0 and "Warning" not in err

    report("a")
    address = cli("wandb", "dashboard")[1]
    made_up("fed-ncm", range(3), shots=1)
    for name in "abb":
        report(name)
    assert len(service.runs) == 3  # the changed report is a new run, and the repeated one is not
    dashboard = Dashboard(service, cli)
    assert address.startswith(service.url) and cli("wandb", "dashboard")[1] == address and len(service.views) == 1

    for name in "ab":
        (run,) = dashboard.group_of(f"report: {name}, profile laptop")
        media = figures(run.rows)[0]
        assert len(media) == 4
        for key, entry in media.items():
            assert sum(f'"{key}"' in json.dumps(panel) for panel in dashboard.panels) == 1
            assert [other for group in dashboard.groups.values() for other in group if key in other.summary] == [run]
            place = "released" if key.endswith("_released") else ""
            local, sent = tmp_path / name / place / key.rpartition("-")[2], run.files[entry["path"]]
            if key.startswith("figures/"):
                assert sent == local.with_suffix(".png").read_bytes() and entry["caption"].startswith("Curves. CIFAR")
                continue
            table = json.loads(sent)
            rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
            assert [row["Block"] for row in rows] == ["five", "one"]
            for row, printed in zip(rows, csv.DictReader(local.with_suffix(".csv").open()), strict=True):
                assert row["Caption"] == f"Novel classes. {printed['Setting']}"
                for column in (*"12345678", "Avg", "PD"):
                    assert f"{row[column]:.2f}" == printed[column]


def offline_rows(folder):
    """A .wandb file is a LevelDB log of protobuf records."""
    rows = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, pending = path.read_bytes(), HEADER, b""
        while at + HEADER <= len(data):
            if BLOCK - at % BLOCK < HEADER:
                at += BLOCK - at % BLOCK
                continue
            length, part = struct.unpack_from("<HB", data, at + 4)
            pending += data[at + HEADER : at + HEADER + length]
            at += HEADER + length
            if part in (1, 4):  # whole, or last
                items, pending = Record.FromString(pending).history.item, b""
                if items:
                    rows.append({item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


def test_a_sweep_repeated_offline_writes_each_row_once(service, lab, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for experiment in ("table1", "table1", "ablation"):
        assert (
            "Warning" not in cli("sweep", *lab.experiment(experiment, tmp_path, "--methods", "fed-ncm", "--wandb"))[2]
        )
    (record,) = read_records(tmp_path)
    code, _, err = cli("wandb", "sync", "--results", tmp_path)
    assert code == 0 and "Nothing was sent" in err and "Written before: 1" in err
    assert figures(offline_rows(tmp_path)) == list(events(record))
    code, _, err = cli("wandb", "dashboard")
    assert code == 2 and "offline" in err and not service.requests

    store(again := computed_again(record), tmp_path)
    assert "Written before: 0" in cli("wandb", "sync", "--results", tmp_path)[2]
    wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")
    subprocess.run([sys.executable, "-m", "wandb", "sync", "--yes", tmp_path / "wandb"], check=True, cwd=tmp_path)
    assert "Already there: 1" in cli("wandb", "sync", "--results", tmp_path)[2]
    dashboard = Dashboard(service, cli)
    dashboard.assert_shows([again])
    assert dashboard.group_of(record.run)[0].tags == ["ablation", "table1"]


def test_a_disabled_client_is_not_called_a_mirror(service, cli, tmp_path, three, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    code, _, err = cli("wandb", "sync", "--results", tmp_path)
    assert code == 0 and "Nothing was sent" in err and not service.requests


def test_nothing_touches_wandb_unless_asked(lab, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    code, _, err = cli(*lab.command("fed-ncm", tmp_path))
    assert code == 0 and "wandb" not in err and not (tmp_path / "wandb").exists()
