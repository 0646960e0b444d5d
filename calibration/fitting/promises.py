"""Which lesions bear the promise of a sensitivity, and the limits that they set.

At a site, the maker's lesions go on bearing it for the classes that the site has too few of.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import risk_control
from edge_uq.decision import thresholds
from edge_uq.decision.thresholds import Calibration, Maker, Policy, PromisedGroup

SENSITIVITIES = (0.9, 0.95, 0.98, 0.99)
"""The thresholds for these are stored too, so that `evaluate` can show what each would give."""
_MIN_SITE_LESIONS = 10
"""With fewer lesions of a class, a site keeps the maker's evidence for it."""


def scarce_classes(labels: Integers, lesions: Integers, classes: int) -> Flags:
    """Return (classes,)."""
    return np.array([len(np.unique(lesions[labels == label])) < _MIN_SITE_LESIONS for label in range(classes)])


@dataclass(frozen=True)
class Promises:
    """A policy, and the labels of the N images that it is calibrated on."""

    labels: Integers
    lesions: Integers
    """(N,): a number that the images of one lesion, or of one patient, share."""
    classes: Sequence[str]
    policy: Policy
    earlier: Calibration | None = None
    """At a site, the calibration that the bundle came with."""
    knows_lesions: bool = True
    """Otherwise `lesions` numbers the images, as in the samples of an old run."""

    @cached_property
    def is_critical(self) -> Flags:
        return self.policy.is_critical(self.classes)

    @cached_property
    def prevalence_offsets(self) -> Floats:
        """(classes,): Bayes' rule from these labels' critical share to the policy's, as offsets to the logits."""
        if self.policy.prevalence is None:
            return np.zeros(len(self.classes))
        # Half an image on each side keeps the odds finite where one side has none.
        observed = (self.is_critical[self.labels].sum() + 0.5) / (len(self.labels) + 1)
        return self.is_critical * (special.logit(self.policy.prevalence) - special.logit(observed))

    @cached_property
    def maker(self) -> Maker | None:
        """What a site keeps of the maker's calibration. After another site's, it is still the first maker's."""
        if not self.earlier:
            return None
        first = self.earlier.maker or _as_maker(self.earlier)
        scarce = scarce_classes(self.labels, self.lesions, len(self.classes))
        kept = tuple(name for name, is_scarce in zip(self.classes, scarce, strict=True) if is_scarce)
        return first.model_copy(update={"kept": kept, "prevalence_offsets": tuple(self.prevalence_offsets.tolist())})

    @cached_property
    def groups(self) -> dict[float, list[PromisedGroup]]:
        """For each sensitivity in rising order, the groups of critical lesions that it is promised for."""
        if not (self.policy.critical and self.policy.sensitivity):
            return {}
        return {rate: self._groups_for(rate) for rate in sorted({self.policy.sensitivity, *SENSITIVITIES})}

    @property
    def promised(self) -> list[PromisedGroup]:
        """The groups for the policy's own sensitivity."""
        return self.groups.get(self.policy.sensitivity or 0, [])

    def lowest_risks(self, probabilities: Floats, group: PromisedGroup) -> Floats:
        """Return, in rising order, each lesion's lowest risk among its images of the group's classes.

        An image that is labelled critical can never be cleared, and counts as infinite. The other conditions for
        `accept` only ever refer more, and were fitted on these images, so the bound does not lean on them.
        """
        members = np.isin(self.labels, [self.classes.index(name) for name in group.classes])
        called_critical = self.is_critical[probabilities[members].argmax(axis=1)]
        risk = np.where(called_critical, np.inf, thresholds.risk(probabilities[members], self.is_critical))
        return risk_control.lowest_of_each(risk, self.lesions[members])

    def risk_thresholds(self, probabilities: Floats) -> dict[float, float]:
        """Return each sensitivity's threshold: the lowest that any of its groups needs, or 0 if one is too small.

        Taking the lowest costs no confidence: the promise can fail only if the bound of the worst group does.
        """
        found, lowest = {}, risk_control.MAX_RISK
        # A higher sensitivity pools more classes, but must not lose what a lower one gave a class.
        for rate, groups in self.groups.items():
            for group in groups:
                # Where the maker's lesions bear the promise, none of the site's few may be cleared either.
                risks = self.lowest_risks(probabilities, group)
                if group.max_cleared is not None and risks.size:
                    lowest = min(lowest, float(risks[group.max_cleared]))
            found[rate] = lowest if all(group.max_cleared is not None for group in groups) else 0
        return found

    def class_limits(self, probabilities: Floats) -> list[float | None]:
        """Return the same bound as for the risk, on each class's own probability, where it has lesions enough."""
        limits: list[float | None] = [None] * len(self.classes)
        for group in self.promised:
            if len(group.classes) == 1 and group.max_cleared is not None:
                label = self.classes.index(group.classes[0])
                members = self.labels == label
                lowest = risk_control.lowest_of_each(probabilities[members, label], self.lesions[members])
                limits[label] = float(lowest[group.max_cleared])
        return limits

    def _groups_for(self, sensitivity: float) -> list[PromisedGroup]:
        """The site's own groups come before the maker's, and must bound at least one class."""

        def groups_of(names: Sequence[str]) -> list[PromisedGroup]:
            found = risk_control.promised_groups(self.labels, self.lesions, self.classes, names, sensitivity)
            if self.knows_lesions:
                return found
            # Only the threshold that clears none is the same however the images group into lesions.
            return [group.model_copy(update={"max_cleared": 0}) if group.max_cleared else group for group in found]

        maker, critical = self.maker, self.policy.critical
        if not maker or sensitivity > maker.sensitivity:
            return groups_of(critical)
        inherited = [name for name in critical if name in maker.lesions and name in maker.kept]
        groups = groups_of([name for name in critical if name not in inherited])
        if groups and groups[-1].max_cleared is None and set(groups[-1].classes) <= maker.lesions.keys():
            inherited += groups.pop().classes
        if all(group.max_cleared is None for group in groups):
            return groups_of(critical)
        return groups + [
            PromisedGroup(classes=(name,), lesions=maker.lesions[name], max_cleared=0, of_maker=True)
            for name in inherited
        ]


def _as_maker(calibration: Calibration) -> Maker:
    """Return the lesions behind each class that has a promise of its own, and a limit that a site can apply."""
    has_limits = any(fitted[0].class_limits for fitted in calibration.by_method.values())
    lesions = {
        group.classes[0]: group.lesions
        for group in calibration.promised
        if has_limits and len(group.classes) == 1 and group.max_cleared is not None
    }
    return Maker(sensitivity=calibration.policy.sensitivity or 0, lesions=lesions)
