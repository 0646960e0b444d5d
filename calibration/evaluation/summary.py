"""An evaluation in plain sentences, for a reader who knows no machine learning."""

from collections.abc import Iterable

from edge_uq.calibration.evaluation.bootstrap import Estimate
from edge_uq.calibration.evaluation.corruptions import CORRUPTIONS
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.decision.thresholds import CONFIDENCE_LEVEL
from edge_uq.progress import format_names
from edge_uq.result import CalibrationStatus, Verdict


def percent(share: float) -> str:
    """Return a share with one decimal. Only all is 100%, and only none is 0%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def headline(evaluation: Evaluation) -> str:
    samples = f"adaptive T<={evaluation.samples}" if evaluation.adaptive else f"T={evaluation.samples}"
    return (
        f"{evaluation.model} on {evaluation.data} ({evaluation.split}): {evaluation.images} images, "
        f"method {evaluation.method}, {samples}, back end {evaluation.backend}, calibration {evaluation.calibration}"
    )


def alert(evaluation: Evaluation) -> str | None:
    """Return what must be read before any figure, since referring everything makes several of them perfect."""
    if cause := evaluation.why_nothing_is_accepted:
        return f"This bundle accepts nothing, so every lesion goes to a clinician: {cause}."
    if not evaluation.verdicts[Verdict.ACCEPT]:
        return "This bundle accepted none of these images, so every one of the lesions would go to a clinician."
    return None


def paragraphs(evaluation: Evaluation) -> list[str]:
    figures, overlap = evaluation.metrics, sum(evaluation.overlap.values())
    tested = f"The model was tested on {counted(evaluation.images, 'image')} of {counted(evaluation.lesions, 'lesion')}"
    if overlap:
        tested += f". It was made with {overlap:,} of those images, so expect worse on new ones."
    else:
        tested += " that it had not met."
    if evaluation.calibration is CalibrationStatus.NONE:
        found = [tested]
    elif not evaluation.critical:
        found = [f"{tested} None of its classes is critical, so it has no sensitivity, specificity or NPV."]
        found.append(f"Accept means that the model stands by its label. {_promise(evaluation)}")
        found.append(f"It accepted {with_interval(figures['accepted'])} of the images.")
        if figures["accepted_accuracy"].n:
            found[-1] += f" Of those, {with_interval(figures['accepted_accuracy'])} were right."
    else:
        critical = f"These classes are critical, and must not be missed: {_listed(evaluation, evaluation.critical)}."
        found = [f"{tested} {critical}", f"{_meaning_of_accept(evaluation)} {_promise(evaluation)}"]
        found += [_misses(evaluation), _spared(evaluation)]
    if len(evaluation.corruptions) > 1 and figures["sensitivity"].n:
        found.append(_worst_change(evaluation))
    if evaluation.prevalence is not None:
        found.append(
            f"Its risk and confidence are set for a clinic where {percent(evaluation.prevalence)} of lesions are "
            f"critical. Of these images {percent(figures['sensitivity'].n / evaluation.images)} are. The further apart "
            "those two lie, the less the reliability and the accuracy here say about that clinic."
        )
    if evaluation.unknown_classes:
        found.append(
            f"The figures leave out {counted(figures['ood.unknown'].n, 'image')} of classes that the model lacks "
            f"({format_names(evaluation.unknown_classes)}). It cleared {evaluation.unknown_cleared:,} of them."
        )
    if against := evaluation.against:
        found.append(
            f"Compared with {against.model} on {counted(against.images, 'image')}, it cleared "
            f"{counted(len(against.only_this_clears), 'critical image')} that the other did not, and the other cleared "
            f"{len(against.only_other_clears):,} that it did not."
        )
    return found


def _meaning_of_accept(evaluation: Evaluation) -> str:
    if evaluation.rules_out:
        return (
            "Accept means that the model rules out every critical class, and nothing more: its label is only advice. "
            "An accepted image is cleared, which would send the patient home."
        )
    return (
        "Accept means that the model stands by its label, and that label can be a critical class. An image is cleared "
        "only when it is accepted as a class that is not critical, which would send the patient home."
    )


def _promise(evaluation: Evaluation) -> str:
    promises, scarce = [], ""
    if (sensitivity := evaluation.promised_sensitivity) is not None:
        promises.append(f"at most {100 * (1 - sensitivity):g}% of each critical class's lesions are cleared")
        for group in evaluation.promised_groups:
            names = _listed(evaluation, group.classes)
            if group.max_cleared is None:
                scarce = f" It had too few calibration lesions of {names} for that, so it clears nothing."
            elif len(group.classes) > 1:
                scarce = f" These had few calibration lesions, and count as one class: {names}."
        if taken := [group.classes[0] for group in evaluation.promised_groups if group.of_maker]:
            scarce += f" For {_listed(evaluation, taken)}, that rests on the maker's lesions and not on this site's."
    if evaluation.promised_max_error is not None:
        promises.append(f"at most {100 * evaluation.promised_max_error:g}% of accepted labels are wrong")
    if not promises:
        return "Its calibration is of an early format, and promises nothing; `edge-uq calibrate` fits one that does."
    confidence = f"{CONFIDENCE_LEVEL:.0%} confidence"
    if len(promises) > 1:
        confidence += f" for each and {2 * CONFIDENCE_LEVEL - 1:.0%} for both together"
    promised = ", and that ".join(promises)
    return f"For lesions like those that calibrated it, it promises that {promised}, with {confidence}.{scarce}"


def _listed(evaluation: Evaluation, classes: Iterable[str]) -> str:
    return format_names(map(evaluation.in_words, classes), 12)


def _misses(evaluation: Evaluation) -> str:
    sensitivity, missed = evaluation.metrics["sensitivity"], evaluation.clearance["critical_cleared"]
    if not sensitivity.n:
        return "No image is of a critical class, so these figures cannot say how many such lesions it would miss."
    text = (
        f"Of {counted(sensitivity.n, 'critical image')}, it cleared {missed:,}. "
        f"That is a sensitivity of {with_interval(sensitivity)}."
    )
    by_class = {name: evaluation.metrics[f"cleared.{name}"] for name in evaluation.critical}
    if missed and len(by_class) > 1:
        name, worst = max(by_class.items(), key=lambda pair: pair[1].value or 0)
        text += f" It missed {evaluation.in_words(name)} most often: {hits(worst):,} of {worst.n:,}."
    if absent := [name for name, cleared in by_class.items() if not cleared.n]:
        text += f" No image shows {_listed(evaluation, absent)}."
    promised = evaluation.promised_sensitivity or 0
    if short := [name for name, cleared in by_class.items() if (cleared.low or 0) > 1 - promised]:
        text += (
            f" On these images it falls short of the promised {100 * promised:g}% for {_listed(evaluation, short)}, "
            "by more than chance."
        )
    return text


def _spared(evaluation: Evaluation) -> str:
    specificity, npv = evaluation.metrics["specificity"], evaluation.metrics["npv"]
    if not specificity.n:
        return "Every image is of a critical class, so these figures cannot say how many others it would clear."
    text = (
        f"Of {counted(specificity.n, 'other image')}, it cleared {hits(specificity):,}. "
        f"That is a specificity of {with_interval(specificity)}."
    )
    if npv.n:
        text += (
            f" Of all the images that it cleared, {with_interval(npv)} were not critical. This negative predictive "
            f"value (NPV) holds where {percent(1 - specificity.n / evaluation.images)} of images are critical, as here."
        )
    return text


def _worst_change(evaluation: Evaluation) -> str:
    unchanged, *changed = evaluation.corruptions
    before = unchanged.metrics["critical_cleared"]
    worst = max(changed, key=lambda row: hits(row.metrics["critical_cleared"]))
    after = worst.metrics["critical_cleared"]
    text = f"The pictures were also changed in {len(changed)} ways, from mild to plainly spoilt."
    if hits(after) <= hits(before):
        return f"{text} None made it clear more critical images than the {hits(before):,} that it cleared unchanged."
    return (
        f"{text} The worst was {worst.name}, {CORRUPTIONS[worst.change].meaning}: it then cleared {hits(after):,} "
        f"critical images, or {with_interval(after)}, against {hits(before):,} unchanged."
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def hits(share: Estimate) -> int:
    """Return the number of images that a share stands for."""
    return round((share.value or 0) * share.n)


def with_interval(share: Estimate) -> str:
    value, low, high = (percent(number or 0) for number in (share.value, share.low, share.high))
    return f"{value} ({low} to {high})"
