"""Runs that read the CIFAR-100 archive in its own order stay valid, and apart from those in the canonical order."""

from argparse import Namespace
from types import SimpleNamespace

import pytest

import made_up_cifar as cifar
import toy
from ffscil.datasets import cifar100
from ffscil.images.dataset import load_dataset
from ffscil.plan import plan_run
from ffscil.runs.on_disk import wanted_fingerprints
from ffscil.runs.record import read_record
from ffscil.runs.runner import prepare
from ffscil.settings import DataSettings
from ffscil.studies.fedtpg.study import FedTpg
from ffscil.tools.fetch import fetch_dataset

SMALL = toy.SETTINGS | {"split.base_classes": 2, "shots": 2}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    cifar.install_canonical(tmp_path, monkeypatch)
    return cifar.write_official(tmp_path / "copy", cifar.shuffled(cifar.made_up()), monkeypatch)


def test_a_run_in_the_own_order_is_found_and_reported_but_never_pooled(archive, tmp_path, monkeypatch):
    usual, own = (plan_run("fed-ncm", "laptop", "cifar100", SMALL | more) for more in ({}, {"data.order": "own"}))
    with monkeypatch.context() as unmapped:  # as a release without the index made it
        unmapped.setattr(cifar100, "in_canonical_order", lambda dataset, *_: dataset)
        old = read_record(prepare(usual, archive, tmp_path / "results").execute())
    assert prepare(own, archive, tmp_path / "results").directory.name == old.run
    assert wanted_fingerprints([usual], [old], str(archive)) == {"cifar100": {old.data_fingerprint}}
    new = old.model_copy(update={"data_fingerprint": load_dataset("cifar100", tmp_path / "canonical").fingerprint()})
    for plan, record in ((usual, new), (own, old)):
        assert wanted_fingerprints([plan], [old, new], str(archive)) == {"cifar100": {record.data_fingerprint}}


def test_so_is_a_study(archive):
    study = FedTpg("fedtpg")
    usual, own = (
        study.setups(Namespace(profile="laptop", set=more, seeds=[], dataset="cifar100", data=str(archive)))[0]
        for more in ([], ["data.order=own"])
    )
    new, old = (
        SimpleNamespace(data_fingerprint=load_dataset("cifar100", archive, DataSettings(order=order)).fingerprint())
        for order in ("canonical", "own")
    )
    assert usual.settings == own.settings and study._on_one_copy(usual, [old]) == ([old], [])
    assert [study._on_one_copy(setup, [old, new])[0] for setup in (usual, own)] == [[new], [old]]


def test_fetch_copies_class_folders_that_were_put_in_order(archive, tmp_path):
    renamed = cifar.write_folders(tmp_path / "renamed", cifar.shuffled(cifar.made_up()))
    _, copy = fetch_dataset("cifar100", str(renamed), DataSettings(), tmp_path / "bundle")
    assert len(list(copy.rglob("*.png"))) == 36
    assert load_dataset("cifar100", copy).fingerprint() == load_dataset("cifar100", archive).fingerprint()
