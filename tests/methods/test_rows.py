"""How rows of different tasks compete: centring, and the releases' untrained rows."""

import math

import pytest
import torch
from torch.nn import functional

import toy
from ffscil.method import Task
from ffscil.methods.shared.prompts import head_logits, linear_head, task_cross_entropy
from ffscil.methods.shared.rows import CENTRED_NOTE, seen_scores, with_centred_rows
from ffscil.methods.shared.training import descend, trainable
from ffscil.plan import plan_run

PROMPT_BASELINES = ["fed-l2p", "fed-dualp", "fed-codap", "fed-cprompt"]


def test_centring_by_hand():
    head = {"head.weight": torch.tensor([[9.0, 9], [1, 2], [3, 8], [7, 7]]), "head.bias": torch.tensor([9.0, 1, 2, 7])}
    centred = with_centred_rows(head, Task(1, 1, 3, 1))
    assert centred["head.weight"].tolist() == [[9, 9], [-1, -3], [1, 3], [7, 7]]
    assert centred["head.bias"].tolist() == [9, -0.5, 0.5, 7]
    assert head["head.bias"].tolist() == [9, 1, 2, 7]


def test_centring_changes_no_loss_or_gradient_within_the_task():
    task, labels = Task(1, 2, 5, 1), torch.tensor([2, 4, 4])
    head, features = {"head.weight": torch.randn(6, 4), "head.bias": torch.randn(6)}, torch.randn(3, 4)

    def loss_and_gradients(weights):
        learned = trainable(weights | {"features": features})
        loss = task_cross_entropy(head_logits(learned, learned["features"]), labels, task)
        return loss, torch.autograd.grad(loss, list(learned.values()))

    torch.testing.assert_close(loss_and_gradients(with_centred_rows(head, task)), loss_and_gradients(head))


def test_the_row_of_a_task_of_one_class_takes_no_image_from_the_others():
    head = {"head.weight": torch.randn(4, 8), "head.bias": torch.tensor([-9.0, -9, -9, 0])}
    for task in (Task(0, 0, 3, 1), Task(1, 3, 4, 1)):
        head = with_centred_rows(head, task)
    assert (head_logits(head, torch.randn(50, 8)).argmax(1) < 3).all()


def test_small_batches_sink_the_base_rows_under_untrained_ones_unless_they_are_centred():
    base, labels = Task(0, 0, 40, 1), torch.arange(40).repeat(4)
    features = 1 + torch.randn(40, 128)[labels] + torch.randn(160, 128)  # as a ViT's, they share a large mean
    head = trainable(linear_head(45, 128))

    def losses(rows):
        return {"loss": task_cross_entropy(head_logits(head, features[rows]), labels[rows], base)}

    for _ in range(12):  # Adam starts anew in each round
        descend(torch.optim.Adam(head.values(), 0.02), torch.randperm(160)[:48].split(8), losses)

    def accuracy(weights):
        return (head_logits(weights, features).argmax(1) == labels).float().mean()

    assert accuracy(head) < 0.3
    assert accuracy(with_centred_rows(head, base)) > 0.8


@pytest.mark.parametrize("name", PROMPT_BASELINES)
def test_every_task_ends_centred_and_the_record_says_so(lab, name):
    trace = lab.trace(name)
    for task in trace.tasks:
        logits = head_logits(trace.ended[-1], functional.normalize(torch.randn(3, 64)))
        torch.testing.assert_close(logits[:, task.classes].sum(1), torch.zeros(3))
    assert trace.record.notes == [CENTRED_NOTE]


@pytest.mark.parametrize("name", PROMPT_BASELINES)
def test_only_the_small_profiles_centre(name):
    method = toy.paper_sized(name)
    state = method.initial_state()
    assert method.end_task(state, method.shape.tasks[0]) is state
    assert method.notes(state) == []
    assert all(plan_run(name, profile).method_settings["centre_rows"] for profile in ("demo", "laptop"))


def test_untrained_rows_by_hand():
    scores, latest = torch.tensor([[3.0, 1, 2], [1, 2, 3]]), Task(0, 0, 2, 1)
    assert seen_scores(scores, latest, untrained_rows_compete=False).tolist() == [[3, 1], [1, 2]]
    assert seen_scores(scores, latest, untrained_rows_compete=True).tolist() == [[3, 1], [-math.inf, -math.inf]]


@pytest.mark.parametrize("name", ["fed-l2p", "fed-dualp", "pilora"])
@pytest.mark.parametrize("compete", [False, True])
def test_an_unseen_class_can_win_an_image_only_where_untrained_rows_compete(lab, name, compete):
    trace, method = lab.trace(name), lab.untrained(name, untrained_rows_compete=compete).method
    state, base = dict(trace.ended[0]), trace.tasks[0]
    if name == "pilora":
        state["prototypes"] = torch.cat([state["prototypes"][:4] + 100, state["prototypes"][4:]])
    else:
        state["head.bias"] = torch.tensor([0.0] * 7 + [1e4])
    scores = method.predict(state, trace.test_images(), base)
    assert scores.shape[1] == base.stop
    assert scores.isneginf().all() if compete else scores.isfinite().all()
