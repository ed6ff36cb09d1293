import pytest
import torch
from torch.nn import functional

import toy
from ffscil.methods.fed3r import ridge_head, with_constant
from ffscil.methods.shared.prototypes import class_means, cosines
from ffscil.methods.teen import TeenSettings, calibrated

EVERYONE = {"federation.clients_per_round": 4, "federation.class_share": 1.0}
PARTITIONS = [
    {},
    EVERYONE,
    EVERYONE | {"federation.base_images": "even", "federation.few_shot_images": "own", "shots": 2},
    EVERYONE | {"federation.base_images": "dirichlet", "federation.alpha": 0.1},
]


def pooled(trace):
    data = trace.data(range(8))
    return data.map(trace.method.backbone.features), data.labels


@pytest.mark.parametrize("partition", PARTITIONS)
def test_ncm_gives_the_pooled_means_and_counts_each_image_once(lab, partition):
    trace = lab.trace("fed-ncm", **partition)
    _, means, counts = class_means(*pooled(trace))
    torch.testing.assert_close(trace.ended[-1]["means"], means)
    assert trace.ended[-1]["counts"].tolist() == counts.tolist()
    assert torch.equal(trace.ended[0]["means"][:4], trace.ended[-1]["means"][:4])


def test_ncm_uploads_a_mean_a_count_and_a_label_per_class(lab):
    exchange = lab.trace("fed-ncm").record.exchanges[0]
    assert exchange.bytes_up == 2 * 3 * (64 + 2) * 4
    assert exchange.bytes_down == 2 * 4 * 4


def test_cosines_ignore_scale():
    rows, others = torch.randn(3, 5), torch.randn(4, 5)
    torch.testing.assert_close(cosines(7 * rows, others * torch.rand(4, 1)), cosines(rows, others))


@pytest.mark.parametrize("partition", PARTITIONS)
def test_fed3r_gives_the_centralised_head(lab, partition):
    trace = lab.trace("fed3r", ridge=1.0, **partition)
    features, labels = pooled(trace)
    x = with_constant(features).double()
    expected = ridge_head(x.T @ x, functional.one_hot(labels).double().T @ x, 1.0)
    torch.testing.assert_close(trace.ended[-1]["head"], expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(expected[:, :-1].norm(dim=1), torch.ones(8))


def test_fed3r_ignores_empty_clients_and_their_order(lab):
    trace = lab.trace("fed3r")
    call = trace.aggregates[1]
    assert not toy.changed(call.after, trace.method.aggregate(call.before, [{}, *reversed(call.messages)], call.phase))


def test_ridge_by_hand():
    # (G + I)^-1 B = (2 / 2, 8 / 4), and the first value is the weight.
    assert ridge_head(torch.tensor([[1.0, 0], [0, 3]]), torch.tensor([[2.0, 8]]), 1.0).tolist() == [[1, 2]]


def test_teen_without_a_shift_is_the_nearest_class_mean(lab):
    plain, teen = (lab.trace(name, **changes).record for name, changes in (("fed-ncm", {}), ("teen", {"shift": 0.0})))
    assert teen.sessions[-1].protocols["strict"].correct == plain.sessions[-1].protocols["strict"].correct


def test_teen_by_hand():
    base, novel = torch.tensor([[2.0, 0], [0, 5]]), torch.tensor([[3.0, 4], [1, 1]])
    sharp = calibrated(novel, base, TeenSettings(shift=0.5, temperature=1e4))
    torch.testing.assert_close(sharp, torch.tensor([[0.3, 0.9], [0.5**0.5, 0.5**0.5]]))


def test_teen_treats_each_novel_class_alone_and_at_any_scale(lab):
    base, novel, settings = torch.randn(6, 4), torch.randn(3, 4), TeenSettings(shift=0.3, temperature=16.0)
    torch.testing.assert_close(
        calibrated(9 * novel[2:], base * torch.rand(6, 1), settings), calibrated(novel, base, settings)[2:]
    )
    trace = lab.trace("teen")
    assert torch.equal(*(trace.method.class_vectors(state)[:6] for state in trace.ended[1:]))
