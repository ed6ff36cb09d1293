import math

import pytest
import torch

import toy
from ffscil.methods.pilora import client_weights, distances, orthogonality_loss


@pytest.mark.parametrize(("task", "count"), [(0, 58_368), (1, 16_128)])
def test_trained_values_on_vit_b(task, count):
    method = toy.paper_sized("pilora")
    message = method.broadcast(method.initial_state(), method.phases(method.shape.tasks[task])[0])
    assert sum(tensor.numel() for name, tensor in message.items() if not name.startswith("frozen/")) == count


def test_a_task_changes_only_its_own_factors_and_prototypes(lab):
    trace = lab.trace("pilora")
    before, after = trace.ended[0], trace.ended[1]
    assert [toy.changed_rows(before[name], after[name]) for name in ("down", "up", "prototypes")] == [[1], [1], [4, 5]]
    assert trace.updates_of(1)[0].update.trained_values == 4 * 4 * 64 + 2 * 64


def test_with_zero_b_the_answer_is_the_nearest_prototype_to_the_frozen_feature(lab):
    trace = lab.trace("pilora")
    state, images = trace.ended[-1] | {"up": 0 * trace.ended[-1]["up"]}, trace.test_images()
    expected = -torch.cdist(trace.method.backbone.features(images), state["prototypes"]) / math.sqrt(64)
    torch.testing.assert_close(trace.method.predict(state, images, trace.tasks[-1]), expected, atol=1e-4, rtol=1e-4)


def test_distance_and_orthogonality_by_hand():
    assert distances(torch.zeros(1, 4), torch.tensor([[2.0, 2, 2, 2], [0, 0, 0, 6]])).tolist() == [[2, 3]]
    first, second = torch.eye(4)[:2].expand(2, 2, 4), torch.eye(4)[2:].expand(2, 2, 4)
    assert orthogonality_loss(first[None][:0], first) == orthogonality_loss(first[None], second) == 0
    assert orthogonality_loss(first[None], -first) == 4


def test_reweighting():
    weights = client_weights(torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[0.0]]))  # r = 1, 1/2, 1/4
    torch.testing.assert_close(weights, torch.tensor([5, 5 / 3, 0]).softmax(0))
    assert weights[0] / weights[2] == pytest.approx(math.exp(5))
    assert client_weights(torch.tensor([[1.0], [-1.0]]), torch.tensor([[0.0]])).tolist() == [0.5, 0.5]
    assert client_weights(torch.tensor([[1.0], [5.0]]), torch.zeros(0, 1)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("summed", [True, False])
def test_later_loras_count_only_when_summed(lab, summed):
    trace, method = lab.trace("pilora"), lab.untrained("pilora", sum_loras=summed).method
    state, up = trace.ended[1], trace.ended[1]["up"].clone()
    up[1] += torch.randn_like(up[1])
    assert (
        torch.equal(*(method.predict(one, trace.test_images(), trace.tasks[1]) for one in (state, state | {"up": up})))
        != summed
    )
