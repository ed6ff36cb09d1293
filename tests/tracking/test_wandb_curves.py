"""Which records share a curve of the dashboard."""

import pytest

from ffscil.runs.reference import reference_records
from ffscil.tracking.content import curve_id


@pytest.mark.parametrize("key", ["plugin_source", "weights_hash"])
def test_seeds_share_a_curve_only_with_the_same_source_and_weights(key):
    record = reference_records()[0]

    def curve(seed, value):
        changes = {"settings": record.settings | {"seed": seed}, "provenance": record.provenance | {key: value}}
        return curve_id(record.model_copy(update=changes))

    assert curve(0, "first") == curve(1, "first") != curve(1, "second")
