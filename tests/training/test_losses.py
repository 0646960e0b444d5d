import math

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from timm.data.mixup import mixup_target
from timm.loss import SoftTargetCrossEntropy

from edge_uq.training import beta_mixture, label_noise, losses
from edge_uq.training.rebalancing import class_offsets

H = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.6, 0.3]])
Y, Z, SWAP = torch.tensor([0, 2]), torch.tensor([1, 1]), torch.tensor([1, 0])


def loss(noise_weight, share):
    return losses.bsm_loss(H.log(), losses.bootstrap_targets(Y, Z, torch.tensor(noise_weight), 3), SWAP, share).item()


def test_bootstrapping_by_hand():
    first, second = 0.8 * math.log(0.5) + 0.2 * math.log(0.25), 0.1 * math.log(0.3) + 0.9 * math.log(0.6)
    assert loss([0.2, 0.9], 1) == pytest.approx(-(first + second) / 2)


def test_a_spoilt_picture_teaches_no_sure_answer():
    found = losses.hedged(torch.eye(4)[[0, 0, 0]], torch.tensor([0, 0.5, 1]))
    np.testing.assert_allclose(found, [[1, 0, 0, 0], [0.85, 0.05, 0.05, 0.05], [0.7, 0.1, 0.1, 0.1]], atol=1e-6)


def test_bsm_by_hand():
    # Both terms of an image's loss use h, the prediction for its mixture.
    first = 0.7 * (0.8 * math.log(0.5) + 0.2 * math.log(0.25)) + 0.3 * math.log(0.25)
    second = 0.7 * (0.1 * math.log(0.3) + 0.9 * math.log(0.6)) + 0.3 * (0.8 * math.log(0.1) + 0.2 * math.log(0.6))
    assert loss([0.2, 0.9], 0.7) == pytest.approx(-(first + second) / 2)


def test_without_doubt_it_is_timms_mixup_and_scikit_learns_cross_entropy():
    assert loss([0.0, 0.0], 0.7) == pytest.approx(SoftTargetCrossEntropy()(H.log(), mixup_target(Y, 3, 0.7)).item())
    assert loss([0.0, 0.0], 1) == pytest.approx(log_loss(Y.numpy(), H.numpy(), labels=[0, 1, 2]))


def weights(each, labels, classes=2):
    return beta_mixture.noise_weights(beta_mixture.noise_posterior(each), each, labels, classes)


def test_the_mixture_finds_the_high_loss_part():
    rng = np.random.default_rng(0)
    flipped = rng.random(2000) < 0.2
    each = 4 * np.where(flipped, rng.beta(6, 4, 2000), rng.beta(1, 12, 2000))
    posterior = beta_mixture.noise_posterior(each)
    assert roc_auc_score(flipped, posterior) > 0.99
    assert (np.diff(posterior[np.argsort(each)]) >= 0).all()
    assert ((weights(each, np.arange(2000) % 2) > 0.5) == flipped).mean() > 0.95


@pytest.mark.parametrize(
    "each",
    [np.full(500, 2.0), np.random.default_rng(0).exponential(0.05, 500), np.array([0.1, 5.0, 0.2]), np.zeros(0)],
    ids=["constant", "all clean", "tiny", "empty"],
)
def test_losses_that_show_no_noise_cast_no_doubt(each):
    np.testing.assert_array_equal(weights(each, np.zeros(len(each), int)), np.zeros(len(each)))


def test_a_rare_hard_class_is_not_relabelled_wholesale():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [950, 50])
    each = np.where(labels, rng.normal(3, 0.3, 1000), rng.exponential(0.1, 1000))
    assert beta_mixture.noise_posterior(each)[labels == 1].mean() > 0.9
    assert (weights(each, labels)[labels == 1] > 0).sum() == 20


def test_flipping_changes_exactly_the_share():
    labels = np.arange(500) % 3
    flipped = label_noise.flip_labels(labels, 0.2, 3, np.random.default_rng(0))
    assert ((flipped != labels).sum(), set(flipped)) == (100, {0, 1, 2})


@pytest.mark.parametrize("pull", [0, 0.6])
def test_rebalancing_takes_out_the_pull_that_is_there(pull):
    rng, counts = np.random.default_rng(0), np.array([20, 200, 2000])
    labels = rng.choice(3, 9000, p=[0.1, 0.2, 0.7])
    logits = 2 * (2 * np.eye(3)[labels] + rng.normal(size=(9000, 3))) + pull * np.log(counts)
    assert class_offsets(logits, labels, counts) == pytest.approx(pull * np.log(10) * np.array([1, 0, -1]), abs=0.12)
