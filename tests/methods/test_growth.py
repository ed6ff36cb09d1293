"""The optional steps that change a finished state."""

from dataclasses import replace

import pytest
import torch

from ffscil.errors import UserError
from ffscil.method import Phase

STATISTICS = ["fed-ncm", "fed-ncm-cnn", "fed3r", "teen", "fed-calib", "fed-ncm-lora", "fed-calib-lora"]
ALL_HELD = {"federation.class_share": 1.0}


def every_other(trace, classes):
    data = trace.data(classes)
    chosen = torch.arange(len(data)) % 2 == 0
    return data.subset(chosen), data.subset(~chosen)


def counts_of(trace):
    return torch.tensor([len(rows) for rows in trace.partition.scenario.train_rows])


def scores(trace, state):
    return trace.method.predict(state, trace.test_images(), trace.tasks[-1])


@pytest.mark.parametrize("name", ["fed-ncm", "fed-ncm-cnn", "fed3r", "teen", "fed-calib"])
def test_taking_images_out_equals_a_run_without_them(lab, name):
    trace = lab.trace(name, **ALL_HELD)
    method, (left_out, kept) = trace.method, every_other(trace, range(8))
    state = method.initial_state()
    for task in (replace(task, shared_images=False) for task in trace.tasks):
        phase, own = Phase(task, 0, "statistics"), kept.subset((kept.labels >= task.start) & (kept.labels < task.stop))
        report = method.client_update(method.broadcast(state, phase), {}, own, phase).message
        state = method.end_task(method.aggregate(state, [report], phase), task)
    without = method.without_images(trace.ended[-1], left_out, counts_of(trace))
    assert torch.equal(without["counts"], state["counts"])
    torch.testing.assert_close(scores(trace, without), scores(trace, state), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("name", STATISTICS)
def test_adding_images_undoes_taking_them_out(lab, name):
    trace = lab.trace(name, **ALL_HELD)
    method, final, (left_out, _) = trace.method, trace.ended[-1], every_other(trace, [4, 7])
    without = method.without_images(final, left_out, counts_of(trace))
    assert without["counts"].tolist() == [8, 8, 8, 8, 2, 5, 5, 3]
    restored = method.with_images(without, left_out)
    torch.testing.assert_close(scores(trace, restored), scores(trace, final), atol=1e-3, rtol=1e-3)


def test_uopps_prototypes_lose_the_images_that_are_taken_out(lab):
    trace = lab.trace("uopp", rectify=False, **ALL_HELD)
    method, state, (left_out, kept) = trace.method, trace.ended[-1], every_other(trace, [6])

    def mean_of(data):
        return method.backbone.features(data.images(), method.slots(state["prompts"][2][None])).mean(0)

    state = state | {"means": state["means"].index_copy(0, torch.tensor([6]), mean_of(trace.data([6]))[None])}
    without = method.without_images(state, left_out, counts_of(trace))
    torch.testing.assert_close(without["means"][6], mean_of(kept))
    assert torch.equal(without["means"][:6], state["means"][:6])


def test_a_method_without_the_steps_says_so(lab):
    trace = lab.untrained("fed-l2p")
    assert not trace.method.defines("grow") and lab.untrained("teen").method.defines("grow")
    with pytest.raises(UserError, match="cannot grow"):
        trace.method.grow({}, trace.tasks[-1])
    with pytest.raises(UserError, match="cannot take more images"):
        trace.method.with_images({}, trace.data([0]))
