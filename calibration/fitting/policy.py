"""Which classes must not be missed, how often they may be, and how often an accepted answer may be wrong."""

import re
from collections.abc import Sequence

from edge_uq.data.datasets import class_key
from edge_uq.decision.thresholds import DEFAULT_MAX_ERROR, DEFAULT_SENSITIVITY, Policy
from edge_uq.errors import UsageError
from edge_uq.progress import format_names

# A name is critical by any of these words, since that errs on the safe side.
_MALIGNANT_WORDS = re.compile(
    r"\b(mel|bcc|akiec|ak|ack|scc|sccka|mal oth|malignant|malignancy|cancer|cancerous|\w*melanomas?|\w*carcinomas?"
    r"|\w*sarcomas?|lentigo maligna|keratoacanthomas?|(actinic|solar) keratos[ei]s|bowen\w*)\b"
)
_NEGATED = re.compile(r"\b(non|not|no|benign)\b|\bnon(?=mel|carc)")
# A name is harmless only if all of it is known: `atypical nevus` is not, and nor is `not melanoma`.
_HARMLESS_NAME = re.compile(
    r"nv|nev|bkl|sek|df|vasc|inf|ben oth|benign|normal|healthy|(non|not|no) ?(malignant|cancer|cancerous)"
    r"|(benign |common )?(melanocytic )?(na?ev(us|i)|moles?)|dermatofibromas?|vascular( lesions?)?"
    r"|(pigmented )?(benign|seborrho?eic|lichenoid) keratos[ei]s( like lesions?)?|solar lentigo|lentigo (nos|simplex)"
    r"|cafe au lait macule|other benign|benign other"
)


def make_policy(
    classes: Sequence[str],
    critical: Sequence[str] | None,
    max_error: float | None = None,
    sensitivity: float | None = None,
) -> Policy:
    """Return the policy. `["none"]` means that no class is critical.

    Without `critical`, every class must have a known name, and those with a malignant one are critical.
    """
    max_error = DEFAULT_MAX_ERROR if max_error is None else max_error
    sensitivity = DEFAULT_SENSITIVITY if sensitivity is None else sensitivity
    if not 0.5 <= sensitivity < 1:
        raise UsageError(f"--sensitivity must be at least 0.5 and under 1, not {sensitivity}; 95% is 0.95")
    if not 0 < max_error < 1:
        raise UsageError(f"--max-error must lie between 0 and 1, not {max_error}; 5% is 0.05")
    if not critical:
        found = tuple(name for name in classes if _sounds_malignant(name))
        strange = [name for name in classes if name not in found and not _HARMLESS_NAME.fullmatch(_words(name))]
        if strange or not found:
            doubt = f"It is not known whether these are harmless: {format_names(strange, 20)}. " * bool(strange)
            raise UsageError(
                f"which of {format_names(classes, 20)} must never be missed? {doubt}"
                "Name each with --critical, or give --critical none"
            )
        return Policy(critical=found, max_error=max_error, sensitivity=sensitivity)
    known = {class_key(name) for name in classes}
    # A class's own name may hold a comma.
    wanted = {class_key(one) for name in critical for one in ([name] if class_key(name) in known else name.split(","))}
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


def _words(name: str) -> str:
    """Return a name's words in lower case, without a number that orders the classes, as in `0_benign`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.strip().lstrip("0123456789"))
    return re.sub(r"[\W_]+", " ", spaced).lower().strip()


def _sounds_malignant(name: str) -> bool:
    words = re.sub(r"\d+", " ", _words(name))
    # Non-melanoma skin cancer is a cancer, whatever its first word.
    return bool(
        re.search(r"melanoma (skin )?cancer", words) or (_MALIGNANT_WORDS.search(words) and not _NEGATED.search(words))
    )
