"""Cross-entropy, mixup, bootstrapping and BSM. The first three are special cases of the last."""

import torch
from torch import Tensor
from torch.nn import functional

_DOUBT_WHEN_SPOILT = 0.4


def bootstrap_targets(labels: Tensor, predicted: Tensor, noise_weight: Tensor, classes: int) -> Tensor:
    """Return (1 - w) y + w z, as (N, classes). Ge et al., eq. 2.

    `labels` (y) and `predicted` (z, for the unmixed images) are class numbers; `noise_weight` (w) is (N,).
    """
    given, own = (functional.one_hot(numbers, classes).to(noise_weight.dtype) for numbers in (labels, predicted))
    return torch.lerp(given, own, noise_weight[:, None])


def hedged(targets: Tensor, spoilt: Tensor) -> Tensor:
    """Return (N, classes) targets that are spread over all classes as far as their (N,) pictures are spoilt.

    A melanoma without its colours or its detail looks like a naevus, so no spoilt picture may teach a sure answer.
    This is outlier exposure (Hendrycks et al. 2019), which here keeps most of the label.
    """
    return torch.lerp(targets, torch.full_like(targets, 1 / targets.shape[1]), _DOUBT_WHEN_SPOILT * spoilt[:, None])


def mix(batch: Tensor, partners: Tensor, share: float) -> Tensor:
    """Return `share` of each row plus the rest from its partner's. Ge et al., eq. 1."""
    return batch if share == 1 else torch.lerp(batch[partners], batch, share)


def bsm_loss(logits: Tensor, targets: Tensor, partners: Tensor, share: float) -> Tensor:
    """Return the mean of Ge et al.'s eq. 3, where `logits` (h) are for the mixed images.

    With one-hot `targets` this is mixup, with `share` 1 it is bootstrapping, and with both, cross-entropy.
    """
    return functional.cross_entropy(logits, mix(targets, partners, share))
