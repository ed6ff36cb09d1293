"""The model that a user ships has seen all of their images, and all of their sites."""

import re
import shlex

import numpy as np
import pytest

import ffscil
import site_lab
import toy
from ffscil.deploy.card import model_card
from ffscil.plan import NAMED_SITES, NOTHING_LEFT_OUT, parse_assignments, plan_run
from ffscil.runs.record import read_record
from ffscil.runs.results import records_like

SETTINGS = toy.NETWORKS | {"data.image_side": 32}


def write_class(folder, colour, count):
    folder.mkdir(parents=True)
    random = np.random.default_rng(count)
    for index in range(count):
        # Noise that is coarser than a thumbnail, so that no image is a near copy of another.
        toy.picture(colour, random, 4).resize((8, 8)).save(folder / f"{index}.png")


def images_seen(record):
    return [count for task in record.shape.tasks for count in record.distinct_images(task)]


def card_of(run):
    return model_card(ffscil.load_model(run), 1, [])


def test_the_cards_command_trains_the_same_method_on_all_but_a_small_test(cli, tmp_path):
    data, results = tmp_path / "photos", tmp_path / "results"
    for name, colour, count in zip("abcde", toy.COLOURS, (560, 50, 10, 50, 5), strict=False):
        write_class(data / name, colour, count)
    leaving_out = {"split.ways": 1, "split.few_shot_tasks": 1, "federation.dropout": 0.3, "shots": 2}
    settings = SETTINGS | leaving_out | {"method.shrinkage": 2.0}
    compared = ffscil.run("fed-calib", "demo", dataset="folder", data=data, settings=settings, results=results)
    assert images_seen(read_record(compared)) == [16, 16, 8, 2]

    (command,) = (line for line in card_of(compared).splitlines() if "--all-images" in line)
    words = [data if word == "YOUR_DATA" else word for word in shlex.split(command)[1:]]
    code, printed, error = cli(*words, "--results", results)
    assert code == 0, error
    shipped = results / printed.splitlines()[-1]
    record, card = read_record(shipped), card_of(shipped)
    assert images_seen(record) == [460, 40, 8, 40, 4] and record.sessions[-1].total == [100, 10, 2, 10, 1]
    assert record.settings["method.shrinkage"] == 2 and ffscil.load_model(shipped).calibration
    assert "--all-images" not in card and "every training image" in card and "up to 100 images" in card

    write_class(tmp_path / "f", toy.COLOURS[5], 3)
    assert cli("learn", shipped, tmp_path / "f", "--out", tmp_path / "model")[0] == 0
    assert ffscil.load_model(tmp_path / "model").predict([data / "e" / "0.png", tmp_path / "f" / "0.png"]) == ["e", "f"]


def test_the_card_of_real_sites_gives_the_servers_command_and_the_sites_then_use_all_images(tmp_path):
    sites = site_lab.SiteLab(site_lab.write_sites(tmp_path / "sites"), tmp_path)
    assert re.search(r"ffscil serve --method fed-ncm --profile demo .*--all-images\n", card_of(sites.serve("fed-ncm")))
    record = read_record(sites.serve("fed-ncm", all_images=True, **NOTHING_LEFT_OUT))
    assert images_seen(record) == [len(list(sites.data.glob(f"*/train/{name}/*"))) for name in record.shape.class_names]


@pytest.mark.parametrize("words", [["--shots", "5"], ["--set", "federation.client_images=96"]])
def test_a_setting_that_would_leave_images_out_is_refused(cli, tmp_path, words):
    code, _, error = cli(
        "run", "--method", "fed-ncm", "--profile", "demo", "--all-images", *words, "--results", tmp_path
    )
    assert code == 2 and "--all-images needs" in error and not any(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["fed-l2p", "uopp"])
def test_a_trained_method_takes_every_image_in_every_round(lab, tmp_path, method):
    own = {key: value for key, value in toy.settings_for(method).items() if not key.startswith("federation.")}
    settings = own | {"all_images": True, "federation.base_rounds": 1, "federation.rounds": 1}
    run = ffscil.run(method, "demo", dataset="folder", data=lab.data, settings=settings, results=tmp_path)
    record = read_record(run)
    assert images_seen(record) == [8] * 8 and record.settings["federation.client_images"] == 0


def test_twenty_sites_with_a_class_each_all_take_part_unless_a_number_is_stated(tmp_path):
    for site in range(20):
        write_class(tmp_path / "sites" / f"site{site}" / f"class{site}", (12 * site, 99, 240 - 12 * site), 5)

    def run(changes):
        where = {"dataset": "sites", "data": tmp_path / "sites", "results": tmp_path / "results"}
        return read_record(ffscil.run("fed-ncm", "demo", settings=SETTINGS | changes, **where))

    by_default, drawn = run({}), run({"federation.clients_per_round": 6})
    assert (by_default.clients_per_round, by_default.never_held) == (20, [])
    assert drawn.clients_per_round == 6 and drawn.never_held
    assert records_like(plan_run("fed-ncm", "demo", "sites", SETTINGS), [by_default, drawn]) == [by_default]
    assert images_seen(run({"all_images": True})) == [4] * 20


def test_the_command_of_a_run_with_drawn_sites_draws_them_too():
    plan = plan_run("fed-ncm", "demo", "sites", {"federation.clients_per_round": 6})
    again = plan_run("fed-ncm", "demo", "sites", parse_assignments([shlex.split(plan.command)[-1]]))
    assert again.flat[NAMED_SITES] == "drawn"
