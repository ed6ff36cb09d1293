"""The guard around CUDA graphs, with stand-ins for the recorder. test_accelerator.py records a real graph."""

import pytest
import torch

from ffscil.errors import RunFailed
from ffscil.methods.shared import graphs


def product(x, y):
    return x * y.sin()


def stale(function, examples):
    return lambda x, y: function(examples[0].detach() + 0 * x, y)


def without_a_gradient(function, examples):
    return lambda x, y: function(x, y.detach() + 0 * y)


def refusing(function, examples):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.fixture
def replay(monkeypatch):
    monkeypatch.setattr(graphs, "_recorded", {})
    monkeypatch.setattr(graphs, "_memory_pool", lambda device: None)

    def with_recorder(recorder):
        monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda *given, **options: recorder(*given))
        with torch.no_grad():
            return graphs.replayed("product", product, torch.tensor([2.0, 3.0]), torch.tensor([0.0, torch.pi / 2]))

    return with_recorder


def test_a_right_graph_is_used_and_its_check_draws_no_random_number(replay):
    before = torch.get_rng_state()
    assert replay(lambda function, examples: function).tolist() == [0, 3]
    assert len(graphs._recorded) == 1 and torch.equal(torch.get_rng_state(), before)


def test_a_right_graph_passes_although_a_replay_overwrites_its_examples(replay):
    def as_cuda_does(function, examples):
        def graph(*inputs):
            for buffer, given in zip(examples, inputs, strict=True):
                buffer.detach().copy_(given.detach())
            return function(*inputs)

        return graph

    assert replay(as_cuda_does).tolist() == [0, 3]


@pytest.mark.parametrize("recorder", [stale, without_a_gradient, refusing])
def test_a_wrong_graph_stops_the_run_and_its_cure_works(replay, recorder, monkeypatch):
    with pytest.raises(RunFailed, match="Set FFSCIL_CUDA_GRAPHS=0"):
        replay(recorder)
    monkeypatch.setenv("FFSCIL_CUDA_GRAPHS", "0")
    assert replay(recorder).tolist() == [0, 3]
