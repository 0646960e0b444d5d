"""Which classes must not be missed, how often they may be, and how often an accepted answer may be wrong."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from edge_uq.decision.quality import CHECKS, PICTURE_REASONS
from edge_uq.decision.thresholds import DEFAULT_MAX_ERROR, DEFAULT_SENSITIVITY, Policy
from edge_uq.errors import UsageError
from edge_uq.names import class_key
from edge_uq.progress import format_names
from edge_uq.result import Reason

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


@dataclass(frozen=True)
class PolicyOptions:
    """What a user has asked of a calibration. None leaves the default, or what the bundle had."""

    critical: Sequence[str] | None = None
    """`["none"]` means that no class is critical."""
    max_error: float | Literal["none"] | None = None
    sensitivity: float | None = None
    prevalence: float | None = None
    no_check: Sequence[str] = ()
    """Checks of the picture to turn off, by the reasons that they give."""

    def over(self, old: Policy) -> "PolicyOptions":
        """Return these options, with an earlier policy's values for those that are not given."""
        keeps_prevalence = self.prevalence is None and not self.critical
        # A limit that was only the default for a model without critical classes does not outlive that.
        keeps_error = self.max_error is None and (bool(old.critical) or not self.critical)
        return PolicyOptions(
            self.critical or old.critical or ["none"],
            old.max_error if keeps_error else self.max_error,
            old.sensitivity if self.sensitivity is None else self.sensitivity,
            old.prevalence if keeps_prevalence else self.prevalence,
            (*old.disabled_checks, *self.no_check),
        )

    def policy(self, classes: Sequence[str]) -> Policy:
        policy = make_policy(classes, self.critical, self.max_error, self.sensitivity, self.prevalence)
        return policy.model_copy(update={"disabled_checks": self.disabled_checks()})

    def disabled_checks(self) -> tuple[Reason, ...]:
        names = {str(name).strip().lower() for listed in self.no_check for name in listed.split(",")}
        names = {CHECKS[name].reason.value if name in CHECKS else name for name in names}
        if unknown := sorted(names - set(map(str, PICTURE_REASONS))):
            raise UsageError(f"--no-check {format_names(unknown)}: choose from {', '.join(PICTURE_REASONS)}")
        return tuple(reason for reason in PICTURE_REASONS if reason.value in names)


def make_policy(
    classes: Sequence[str],
    critical: Sequence[str] | None,
    max_error: float | Literal["none"] | None = None,
    sensitivity: float | None = None,
    prevalence: float | None = None,
) -> Policy:
    """Return the policy. With critical and harmless classes it rules out, unless an error limit is given."""
    sensitivity = DEFAULT_SENSITIVITY if sensitivity is None else sensitivity
    if not 0.5 <= sensitivity < 1:
        raise UsageError(f"--sensitivity must be at least 0.5 and under 1, not {sensitivity}; 95% is 0.95")
    limit = None if max_error == "none" else max_error
    for option, rate in (("--max-error", limit), ("--prevalence", prevalence)):
        if rate is not None and not 0 < rate < 1:
            raise UsageError(f"{option} must lie between 0 and 1, not {rate}; 5% is 0.05")
    names = _critical_classes(classes, critical)
    if not 0 < len(names) < len(classes):
        if prevalence is not None or max_error == "none":
            option = "--max-error none" if prevalence is None else "--prevalence"
            raise UsageError(f"{option} needs both critical and harmless classes; name the first with --critical")
        limit = limit or DEFAULT_MAX_ERROR
    return Policy(critical=names, max_error=limit, sensitivity=sensitivity, prevalence=prevalence)


def _critical_classes(classes: Sequence[str], critical: Sequence[str] | None) -> tuple[str, ...]:
    """Without `critical`, every class must have a known name, and those with a malignant one are critical."""
    if not critical:
        found = tuple(name for name in classes if _sounds_malignant(name))
        strange = [name for name in classes if name not in found and not _HARMLESS_NAME.fullmatch(_words(name))]
        if strange or not found:
            doubt = f"It is not known whether these are harmless: {format_names(strange, 20)}. " if strange else ""
            raise UsageError(
                f"which of {format_names(classes, 20)} must never be missed? {doubt}"
                "Name each with --critical, or give --critical none"
            )
        return found
    known = {class_key(name) for name in classes}
    # A class's own name may hold a comma.
    wanted = {class_key(one) for name in critical for one in ([name] if class_key(name) in known else name.split(","))}
    if wanted == {"none"} and "none" not in known:
        wanted = set()
    if unknown := sorted(wanted - known):
        raise UsageError(
            f"--critical {format_names(unknown)}: no such class; the model has {format_names(classes, 20)}"
        )
    return tuple(name for name in classes if class_key(name) in wanted)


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
