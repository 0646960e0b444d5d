"""Two bundles on the same lesions, for `--against`."""

from dataclasses import replace

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import UNDEFINED, Estimate, Figures
from edge_uq.calibration.evaluation.clinical import Answers, critical_classes, main_figures, rules_out
from edge_uq.calibration.evaluation.scoring import ScoredSets, SetResults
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


def compare(scored: ScoredSets, rival: SetResults) -> Comparison:
    """Return both bundles' main figures on the rival's images. Each clears by its own rule; the truth is shared."""
    labelled, predictors = scored.labelled(), (scored.predictor, rival.predictor)
    this_side = SetResults(scored.predictor, rival.images, [labelled[image] for image in rival.images])
    critical = critical_in_either(*predictors)
    this, other = (replace(side.answers, critical_classes=critical) for side in (this_side, rival))
    ours, theirs = main_figures(this), main_figures(other)

    def difference(name: str) -> Estimate:
        if ours[name].value is None or theirs[name].value is None:
            return UNDEFINED
        value, low, high = this.boot.weighted_bounds(lambda w: _figure(this, name, w) - _figure(other, name, w))
        fewer = min(ours[name], theirs[name], key=lambda estimate: estimate.lesions)
        return Estimate.of(value, low, high, fewer.n, fewer.lesions).with_unseen_cases(lowest=-1)

    def misses(side: SetResults, opposite: SetResults) -> tuple[Miss, ...]:
        spelling = {class_key(name): name for name in critical}
        return tuple(
            Miss(name=side.images[n].example.name, true_class=spelling[this.truth[n]], cleared_as=side.results[n].label)
            for n in np.flatnonzero(this.critical & side.answers.cleared & ~opposite.answers.cleared)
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
        images=len(rival.images),
        lesions=len(set(this.lesion)),
        critical=critical,
        notes=tuple(notes),
        unlike=unlike,
        this=ours,
        other=theirs,
        difference={name: difference(name) for name in ours},
        only_this_clears=misses(this_side, rival),
        only_other_clears=misses(rival, this_side),
    )


def _figure(answers: Answers, name: str, weights: Floats) -> Floats:
    """Return (R,): a main figure under (N, R) weights."""
    if name == "risk_auc":
        return metrics.auroc(answers.risk, answers.critical, weights)
    hits, among = answers.shares()[name]
    return metrics.mean(hits, weights, among)


def _gaps(subject: str, one: Predictor, another: Predictor) -> list[str]:
    """Return a sentence for each way in which `one` knows less than `another`."""
    classes, critical = set(map(class_key, one.classes)), set(map(class_key, critical_classes(one)))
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
