"""Taking the pull towards common classes out of a trained network."""

import numpy as np
from scipy import optimize, special

from edge_uq.arrays import Floats, Integers


def class_offsets(logits: Floats, labels: Integers, training_counts: Integers) -> Floats:
    """Return (classes,): what to add to each class's logit: minus tau times its log share of the training images.

    Balanced sampling stops working once a rare class's few images are learnt by heart. Tau, from 0 to 1, minimises
    the class-balanced log loss of held-out `logits` (N, classes), at the temperature that suits it best.
    """
    log_share = np.log(np.maximum(training_counts, 1))
    log_share -= log_share.mean()
    weights = 1 / np.bincount(labels)[labels]

    def balanced_loss(parameters: Floats) -> float:
        tau, sharpness = parameters
        log_probabilities = special.log_softmax(sharpness * (logits - tau * log_share), axis=1)
        return -np.average(log_probabilities[np.arange(len(labels)), labels], weights=weights)

    tau, _ = optimize.minimize(balanced_loss, [0.0, 1.0], bounds=[(0, 1), (0.2, 5)]).x
    return -tau * log_share
