import numpy as np
import pytest

from edge_uq.decision import limits, quality
from edge_uq.decision.limits import Limit
from edge_uq.result import Reason


@pytest.mark.parametrize(
    ("must_be", "threshold", "failing"),
    [
        ("at least", 2, [1, 0, 0, 1]),
        ("at most", 2, [0, 0, 1, 1]),
        ("under", 2, [0, 1, 1, 1]),
        ("at least", None, [1] * 4),
    ],
)
def test_each_comparison_at_its_threshold_and_for_a_nan(must_be, threshold, failing):
    found = limits.failures([Limit("x", must_be, threshold, Reason.GLARE)], {"x": np.array([1, 2, 3, np.nan])})
    assert found[Reason.GLARE].tolist() == failing


def test_stored_scores_without_the_later_checks_keep_their_names_and_signs():
    # As formats 1 and 2 store them: four checks, and then the highest level.
    stored = np.array([[-150, 0, 0, -4, 240], [-80, 0, 0.3, -4, 240], [-150, 0, 0, -4, 20]])
    found = limits.failures(limits.quality_limits({"too-dark": -90, "glare": 0.01}), quality.by_name(stored))
    assert {reason: flags.tolist() for reason, flags in found.items()} == {"too-dark": [0, 1, 1], "glare": [0, 1, 0]}
