"""What earlier releases stored is read in today's shape."""

import json

import pytest

from ffscil.registry import find_method
from ffscil.runs.migrations import CHECKPOINT_HASHES, FIRST_SETTINGS, code_defaults, with_later_settings
from ffscil.runs.record import read_record

SITES_NOTE = "The clients are the data's own 3 sites, each with its own images."


@pytest.fixture
def stored(lab):
    return json.loads((lab.trace("fed-ncm").directory / "record.json").read_text())


@pytest.fixture
def read(tmp_path):
    def written_and_read(content):
        (tmp_path / "record.json").write_text(json.dumps(content))
        return read_record(tmp_path)

    return written_and_read


def test_an_older_record_tells_of_real_sites_by_its_note_or_its_breakdown(stored, read):
    assert stored.pop("has_real_sites") is False
    assert not read(stored).has_real_sites
    assert read(stored | {"data_notes": [SITES_NOTE]}).has_real_sites
    stored["sessions"][-1]["breakdown"]["sites"] = [{"name": "north", "total": 2, "correct": 1}]
    assert read(stored).has_real_sites


def test_a_new_record_is_taken_at_its_word_on_real_sites(stored, read):
    assert read(stored | {"has_real_sites": True}).has_real_sites
    assert not read(stored | {"data_notes": [SITES_NOTE]}).has_real_sites


def test_a_record_from_before_a_setting_ran_with_the_codes_default(stored, read):
    first = {key: stored["settings"][key] for key in FIRST_SETTINGS}
    record = read(stored | {"settings": first})
    settings = record.full_settings
    assert record.settings == first
    assert settings.keys() == code_defaults().keys() and first.items() <= settings.items()
    assert (settings["tf32"], settings["split.tasks"], settings["data.encoding"]) == (False, 0, "")
    teen = find_method("teen").info
    assert with_later_settings({}, teen)["method.shift"] == teen.defaults["shift"]
    assert with_later_settings({"method.shift": 0.75}, teen)["method.shift"] == 0.75


def test_the_first_reference_weights_get_their_checkpoint_hash(stored, read):
    ((weights_hash, checkpoint_hash),) = CHECKPOINT_HASHES.items()
    own = stored["provenance"].pop("checkpoint_hash")
    assert read(stored).checkpoint_hash == ""
    stored["provenance"]["weights_hash"] = weights_hash
    assert read(stored).checkpoint_hash == checkpoint_hash
    stored["provenance"]["checkpoint_hash"] = own
    assert read(stored).checkpoint_hash == own
