import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from edge_uq.training import linear_probe
from edge_uq.training.label_noise import flip_labels


def blobs(counts, width=40, distance=3.0):
    rng = np.random.default_rng(0)
    labels = np.repeat(range(len(counts)), counts)
    return rng.normal(size=(len(labels), width)) + distance * np.eye(width)[labels], labels


@pytest.mark.parametrize("counts", [(700, 500), (500, 300, 300, 100)])
@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_it_finds_the_rate_and_the_wrong_labels(counts, rate):
    features, labels = blobs(counts)
    given = flip_labels(labels, rate, len(counts), np.random.default_rng(1))
    chances, found = linear_probe.label_posterior(features, given, len(counts))
    assert found == pytest.approx(rate, abs=0.04)
    assert roc_auc_score(given != labels, 1 - chances[np.arange(len(given)), given]) > 0.95
    assert (chances.argmax(axis=1) != labels).mean() < rate / 2
    np.testing.assert_allclose(chances.sum(axis=1), 1)


def test_clean_labels_are_kept_even_for_a_rare_class_that_overlaps_a_common_one():
    features, labels = blobs((900, 270, 30))
    features[labels == 2] += 2 * (np.eye(40)[0] - np.eye(40)[2])
    chances, found = linear_probe.label_posterior(features, labels, 3)
    assert found < 0.01
    assert chances[labels == 2, 2].mean() > 0.9


def test_an_images_score_does_not_depend_on_its_own_label(monkeypatch):
    # With more features than images, a probe that had seen the label would repeat it.
    monkeypatch.setattr(linear_probe, "_PENALTIES", np.array([0.1]))
    features, labels = blobs((20, 20), width=200)
    given = np.eye(2)[labels]
    points = (features - features.mean(axis=0)) / features.std(axis=0) / np.sqrt(200)
    expected = Ridge(0.1).fit(points[1:], given[1:]).predict(points[:1])[0]
    assert linear_probe._leave_one_out_scores(features, given)[0] == pytest.approx(expected, abs=1e-4)


def test_a_few_images_keep_their_labels():
    features, labels = blobs((30, 30))
    given = flip_labels(labels, 0.3, 2, np.random.default_rng(1))
    chances, found = linear_probe.label_posterior(features, given, 2)
    assert (chances.tolist(), found) == (np.eye(2)[given].tolist(), 0)


def test_features_that_never_vary_give_finite_chances():
    labels = np.arange(200) % 2
    assert np.isfinite(linear_probe.label_posterior(np.ones((200, 8)), labels, 2).chances).all()
