import pytest
import torch

from ffscil.methods.fed_calib import CalibSettings, corrected, feature_space, pooled_covariance, posterior

SETTINGS = CalibSettings(second_view=True, whiten=True, shrinkage=1.0, base_share=0.25, shot_correction=0.25)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def test_covariance_and_whitening_by_hand():
    # Two classes of two points, at (+-1, 0) around (0, 3) and around (0, -3).
    points, means, counts = double([[1, 3], [-1, 3], [1, -3], [-1, -3]]), double([[0, 3], [0, -3]]), double([2, 2])
    covariance, freedom = pooled_covariance(points.T @ points, means, counts)
    assert (covariance.tolist(), freedom) == ([[2, 0], [0, 0]], 2)
    space = feature_space(points.T @ points, means, counts, SETTINGS)  # it adds sqrt(2 / 2) x the mean variance, 1
    torch.testing.assert_close(space["whitening"] @ space["whitening"].T, double([1 / 3, 1]).diag())
    assert space["noise"] == pytest.approx(1 / 3)
    assert space["spread"].tolist() == pytest.approx([9, 0])


def test_posterior_and_correction_by_hand():
    # The prior's variance is 3 along the base classes' direction, and 1 across it.
    space = {"directions": double([[1, 0]]), "spread": double([4]), "noise": double(1)}
    means, traces = posterior(double([[4, 4], [4, 4]]), double([1, 3]), space, 0.5)
    torch.testing.assert_close(means, double([[3, 2], [3.6, 3]]))
    torch.testing.assert_close(traces, double([1.25, 0.55]))
    torch.testing.assert_close(corrected(double([[0, 2]]), double([60]), 0.5), double([[0, 2]]))


def test_the_posterior_is_that_of_the_dense_gaussian_model():
    directions, spread = torch.linalg.qr(torch.randn(7, 3).double())[0].T, torch.rand(3).double()
    means, counts = torch.randn(4, 7).double(), double([1, 2, 5, 1e9])
    found, traces = posterior(means, counts, {"directions": directions, "spread": spread, "noise": double(0.3)}, 0.25)
    prior = 0.25 * directions.T @ spread.diag() @ directions + 0.75 * spread.sum() / 7 * torch.eye(7)
    for mean, count, one, trace in zip(means, counts, found, traces, strict=True):
        covariance = (prior.inverse() + count / 0.3 * torch.eye(7)).inverse()
        torch.testing.assert_close(one, covariance @ mean * count / 0.3)
        torch.testing.assert_close(trace, covariance.trace())


@pytest.mark.parametrize("deal", ["shared", "even", "dirichlet"])
def test_any_partition_gives_the_centralised_result(lab, deal):
    everyone = {"federation.class_share": 1.0, "federation.clients_per_round": 4}
    alone = everyone | {"federation.clients": 1, "federation.clients_per_round": 1}
    central, federated = (
        lab.trace("fed-calib", **alone),
        lab.trace("fed-calib", **everyone, **{"federation.base_images": deal}),
    )
    assert federated.ended[-1]["counts"].tolist() == [8] * 4 + [5] * 4  # repeated shots count once
    images, last = central.test_images(), central.tasks[-1]
    scores = [trace.method.predict(trace.ended[-1], images, last) for trace in (central, federated)]
    torch.testing.assert_close(*scores, atol=0.02, rtol=0)


def test_the_order_of_uploads_does_not_matter(lab):
    trace = lab.trace("fed-calib", **{"federation.base_images": "dirichlet"})
    call = trace.aggregates[0]
    assert len(call.messages) > 1
    torch.testing.assert_close(trace.method.aggregate(call.before, call.messages[::-1], call.phase), call.after)


def test_a_few_shot_task_is_one_exchange_of_means_and_changes_no_earlier_class(lab):
    trace = lab.trace("fed-calib")
    calls = trace.updates_of(1, "statistics")
    assert len({call.data.client for call in calls}) == len(calls) > 0
    assert all(not call.message and call.update.message.keys() == {"classes", "means", "counts"} for call in calls)
    torch.testing.assert_close(trace.ended[-1]["head"][:4], trace.ended[0]["head"])


@pytest.mark.parametrize("changes", [{"split.base_images": 1}, {"split.base_classes": 1}, {"whiten": False}])
def test_too_little_for_a_covariance_or_a_prior_still_classifies(lab, changes):
    assert lab.trace("fed-calib", **changes).record.row("strict")[-1] >= 70
