"""Which classes must not be missed, how often they may be, and how often an accepted answer may be wrong."""

import re
from collections.abc import Sequence

from edge_uq.data.datasets import class_key
from edge_uq.decision.thresholds import DEFAULT_MAX_ERROR, DEFAULT_SENSITIVITY, Policy
from edge_uq.errors import UsageError
from edge_uq.progress import format_names

_MALIGNANT_WORDS = re.compile(
    r"\b(mel|bcc|akiec|ak|scc|malignant|melanomas?|carcinomas?|actinic keratos[ei]s|bowen\w*)\b"
)
_NEGATED = re.compile(r"\b(non|not|no|benign)\b")


def make_policy(
    classes: Sequence[str],
    critical: Sequence[str] | None,
    max_error: float | None = None,
    sensitivity: float | None = None,
) -> Policy:
    """Return the policy. Without `critical`, classes with a known malignant name are; `["none"]` means none is."""
    max_error = DEFAULT_MAX_ERROR if max_error is None else max_error
    sensitivity = DEFAULT_SENSITIVITY if sensitivity is None else sensitivity
    if not 0.5 <= sensitivity < 1:
        raise UsageError(f"--sensitivity must be at least 0.5 and under 1, not {sensitivity}; 95% is 0.95")
    if not 0 < max_error < 1:
        raise UsageError(f"--max-error must lie between 0 and 1, not {max_error}; 5% is 0.05")
    if not critical:
        found = tuple(name for name in classes if _sounds_malignant(name))
        if not found:
            raise UsageError(
                f"which of {format_names(classes, 20)} must never be missed? "
                "Name each with --critical, or give --critical none"
            )
        return Policy(critical=found, max_error=max_error, sensitivity=sensitivity)
    wanted = {class_key(name) for name in critical}
    known = {class_key(name) for name in classes}
    if wanted == {"none"} and "none" not in known:
        wanted = set()
    if unknown := sorted(wanted - known):
        raise UsageError(
            f"--critical {format_names(unknown)}: no such class; the model has {format_names(classes, 20)}"
        )
    return Policy(
        critical=tuple(name for name in classes if class_key(name) in wanted),
        max_error=max_error,
        sensitivity=sensitivity,
    )


def _sounds_malignant(name: str) -> bool:
    words = re.sub(r"[\W_\d]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).lower()
    # Non-melanoma skin cancer is a cancer, whatever its first word.
    return bool(
        re.search(r"melanoma (skin )?cancer", words) or (_MALIGNANT_WORDS.search(words) and not _NEGATED.search(words))
    )
