"""The two ways in which bootstrapping judges the training labels, and the targets that each gives in their place."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edge_uq.arrays import Floats, Integers
from edge_uq.training import beta_mixture, linear_probe
from edge_uq.training.losses import bootstrap_targets

log = logging.getLogger(__name__)

_HIGH_NOISE_RATE = 0.1


@dataclass(frozen=True)
class BetaMixture:
    """A doubted label gives way to the network's own prediction. It is fitted again for each epoch."""

    labels: Integers
    classes: int
    doubts: Floats
    """(N,): each label's weight w, which is the chance that it is wrong. All zeros trusts every label."""

    @classmethod
    def fit(cls, losses: Floats, labels: Integers, classes: int) -> "BetaMixture":
        posterior = beta_mixture.noise_posterior(losses)
        return cls(labels, classes, beta_mixture.noise_weights(posterior, losses, labels, classes))

    def targets(self, chosen: Integers, views: Tensor, predict: Callable[[Tensor], Tensor]) -> Tensor:
        labels = torch.as_tensor(self.labels[chosen], device=views.device)
        weights = torch.as_tensor(self.doubts[chosen], dtype=torch.float32, device=views.device)
        predicted, doubted = labels.clone(), weights > 0
        if doubted.any():
            predicted[doubted] = predict(views[doubted]).argmax(dim=1)
        return bootstrap_targets(labels, predicted, weights, self.classes)


@dataclass(frozen=True)
class LinearProbe:
    """Every label gives way to the chance of each class. It is fitted once, before the labels are learnt by heart."""

    labels: Integers
    chances: Tensor
    """(N, classes)"""

    @classmethod
    def fit(cls, features: Tensor, labels: Integers, classes: int) -> "LinearProbe":
        posterior = linear_probe.label_posterior(features.cpu().numpy(), labels, classes)
        log.info("an estimated %.1f%% of the training labels are wrong", 100 * posterior.noise_rate)
        if posterior.noise_rate > _HIGH_NOISE_RATE:
            log.warning("a network that cannot tell the classes apart gives a high estimate too; compare --loss ce")
        return cls(labels, torch.as_tensor(posterior.chances, dtype=torch.float32, device=features.device))

    @property
    def doubts(self) -> Floats:
        return 1 - self.chances.cpu().numpy()[np.arange(len(self.labels)), self.labels]

    def targets(self, chosen: Integers, views: Tensor, predict: Callable[[Tensor], Tensor]) -> Tensor:
        return self.chances[chosen]
