"""Two bundles on the same lesions, for `--against`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import UNDEFINED, Bootstrap, Estimate, Figures
from edge_uq.calibration.evaluation.clinical import Answers, critical_classes, main_figures, rules_out
from edge_uq.calibration.evaluation.scoring import Rival, ScoredSets
from edge_uq.names import class_key
from edge_uq.predictor import Predictor
from edge_uq.schema import FrozenModel


class Miss(FrozenModel):
    """An image of a critical class that one bundle clears and the other does not."""

    name: str
    true_class: str
    cleared_as: str


class Comparison(FrozenModel):
    model: str
    """The other bundle's name."""
    images: int
    lesions: int
    critical: tuple[str, ...]
    """The classes that either bundle holds critical."""
    notes: tuple[str, ...]
    unlike: tuple[str, ...]
    """The figures that mean something else for each bundle, so that neither can be called better by them."""
    this: Figures
    other: Figures
    difference: Figures
    """This bundle's figure less the other's, with a paired interval."""
    only_this_clears: tuple[Miss, ...]
    only_other_clears: tuple[Miss, ...]


def critical_in_either(this: Predictor, other: Predictor) -> tuple[str, ...]:
    """Return the classes that either bundle holds critical, each once."""
    names: dict[str, str] = {}
    for name in (*critical_classes(this), *critical_classes(other)):
        names.setdefault(class_key(name), name)
    return tuple(names.values())


def compare(scored: ScoredSets, rival: Rival, resamples: int) -> Comparison:
    """Return both bundles' main figures on the rival's images. Each clears by its own rule; the truth is shared."""
    images, labelled = rival.answers.images, scored.labelled()
    predictors, results = (scored.predictor, rival.predictor), ([labelled[i] for i in images], rival.answers.results)
    critical = critical_in_either(*predictors)
    this, other = (
        replace(Answers.of(predictor, images, own), critical_classes=critical)
        for predictor, own in zip(predictors, results, strict=True)
    )
    boot = Bootstrap(this.lesion, resamples)
    ours, theirs = main_figures(this, boot), main_figures(other, boot)
    first, second = _statistics(this), _statistics(other)

    def difference(name: str) -> Estimate:
        if ours[name].value is None or theirs[name].value is None:
            return UNDEFINED
        bounds = boot.weighted_bounds(lambda weights: first[name](weights) - second[name](weights))
        fewer = min(ours[name], theirs[name], key=lambda estimate: estimate.lesions)
        return Estimate.from_bounds(bounds, fewer.n, fewer.lesions).with_unseen_cases(lowest=-1)

    spelling = {class_key(name): name for name in critical}
    only_this, only_other = (
        tuple(
            Miss(name=images[row].example.name, true_class=spelling[one.truth[row]], cleared_as=own[row].label)
            for row in np.flatnonzero(one.critical & one.cleared & ~another.cleared)
        )
        for one, another, own in ((this, other, results[0]), (other, this, results[1]))
    )
    notes = [*_gaps("This bundle", *predictors), *_gaps("The other bundle", *predictors[::-1])]
    unlike: tuple[str, ...] = ()
    if len({rules_out(one) for one in predictors if one.decision_rule.calibration}) > 1:
        unlike = ("accepted", "accepted_accuracy")
        notes.append(
            f"{'This' if rules_out(scored.predictor) else 'The other'} bundle accepts only what is harmless, whatever "
            "its label, while its rival accepts any label that it is sure of. Compare them by what they clear."
        )
    return Comparison(
        model=rival.predictor.name,
        images=len(images),
        lesions=len(set(this.lesion)),
        critical=critical,
        notes=tuple(notes),
        unlike=unlike,
        this=ours,
        other=theirs,
        difference={name: difference(name) for name in ours},
        only_this_clears=only_this,
        only_other_clears=only_other,
    )


def _statistics(answers: Answers) -> dict[str, Callable[[Floats], Floats]]:
    """Return each main figure as a function from (N, R) weights to (R,)."""
    found = {name: partial(metrics.mean, hits, among=among) for name, (hits, among) in answers.shares().items()}
    return {**found, "risk_auc": partial(metrics.auroc, answers.risk, answers.critical)}


def _gaps(subject: str, one: Predictor, another: Predictor) -> list[str]:
    """Return a sentence for each way in which `one` knows less than `another`."""
    classes, critical = ({class_key(name) for name in own} for own in (one.classes, critical_classes(one)))
    notes = []
    if lacked := [name for name in another.classes if class_key(name) not in classes]:
        notes.append(
            f"{subject} lacks {', '.join(lacked)}. Such images are compared too, and it cannot get them right."
        )
    if one.decision_rule.calibration is None:
        notes.append(f"{subject} has no calibration, so it clears nothing.")
    elif lenient := [name for name in critical_classes(another) if class_key(name) in classes - critical]:
        notes.append(f"{subject} does not hold {', '.join(lenient)} critical. Here, clearing such an image is a miss.")
    return notes
