"""An evaluation as one self-contained HTML page."""

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from edge_uq.calibration.evaluation import charts, gate, summary, text
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.calibration.evaluation.mistakes import Kind, find_mistakes
from edge_uq.calibration.evaluation.scoring import UNKNOWN_CLASSES, ScoredSets
from edge_uq.data.grouping import GroupedImage
from edge_uq.explanation.advice import faults_of_the_picture
from edge_uq.explanation.reasons import PLAIN_WORDS
from edge_uq.imaging.input_spec import Fit, InputSpec
from edge_uq.imaging.loading import load_input_image
from edge_uq.names import class_key
from edge_uq.result import Result

_SHOWN_EXTREMES, _SHOWN_MISSES = 6, 24
_THUMBNAIL = InputSpec(height=160, width=160, fit=Fit.PAD)


def render_report(
    evaluation: Evaluation, scored: ScoredSets, requirements: Sequence[gate.Requirement] = (), thumbnails: bool = False
) -> str:
    """Return the page. Without `thumbnails` it holds no picture, and no name of a file or folder of the data."""
    titles = {name: name for name in scored.outside}
    if not thumbnails:
        titles |= {name: f"set-{n}" for n, name in enumerate(scored.outside, 1) if name != UNKNOWN_CLASSES}
        evaluation, requirements = _without_names(evaluation, requirements, titles)
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = {
            "roc": charts.roc(evaluation, scored.known.answers),
            "risk": charts.risk_reliability(evaluation),
            "npv": charts.npv(evaluation),
            "reliability": charts.reliability(evaluation),
            "referral": charts.referral(evaluation),
            "right_and_wrong": charts.right_and_wrong(scored.known),
            "unfamiliarity": charts.unfamiliarity(scored, {titles[n]: one for n, one in scored.outside.items()}),
            "confusion": charts.confusion(evaluation),
            "against_samples": charts.against_samples(evaluation),
        }
        drawn = {name: list(map(_embedded, section)) for name, section in figures.items()}
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    page = template.render(
        evaluation=evaluation,
        headline=summary.headline(evaluation),
        alert=summary.alert(evaluation),
        summary=summary.paragraphs(evaluation),
        tables=text.tables(evaluation, name_files=thumbnails),
        percent=summary.percent,
        gate=gate.check(requirements, evaluation),
        charts=drawn,
        galleries=_galleries(evaluation, scored) if thumbnails else {},
    )
    # A file name need not be valid Unicode.
    return page.encode(errors="replace").decode()


def _without_names(
    evaluation: Evaluation, requirements: Sequence[gate.Requirement], titles: dict[str, str]
) -> tuple[Evaluation, list[gate.Requirement]]:
    """Return both without the names of folders, since any folder may be named after a patient.

    Those are the data's own, the unfamiliar sets', which get their `titles`, and those of classes that the model lacks.
    """
    renamed = {
        old: new
        for name, title in titles.items()
        for old, new in zip(gate.outside_figures(name), gate.outside_figures(title), strict=True)
        if old != new
    }
    changes = {
        "data": "labelled images",
        "unknown_classes": tuple(f"class {number + 1}" for number in range(len(evaluation.unknown_classes))),
        "metrics": {renamed.get(name, name): estimate for name, estimate in evaluation.metrics.items()},
    }
    return evaluation.model_copy(update=changes), [
        replace(one, name=renamed[one.name], text=one.rule(renamed[one.name])) if one.name in renamed else one
        for one in requirements
    ]


def _galleries(evaluation: Evaluation, scored: ScoredSets) -> dict[str, list[tuple[str, list[str], str]]]:
    """Return, by each gallery's title, its images' names, the lines of their captions and their thumbnails."""
    results = scored.labelled()
    cleared = [image for kind, image, _ in find_mistakes(scored) if kind is Kind.CRITICAL_CLEARED]
    misses = {"Critical images that were cleared": cleared}
    if evaluation.against:
        names = {miss.name for miss in evaluation.against.only_other_clears}
        by_other = [image for image in results if image.example.name in names]
        misses["What this bundle says of critical images that only the other clears"] = by_other
    shown = {
        f"{title} ({_SHOWN_MISSES} of {len(images)})" if len(images) > _SHOWN_MISSES else title: images[:_SHOWN_MISSES]
        for title, images in misses.items()
        if images
    }
    ranked = sorted(scored.known.images, key=lambda image: results[image].entropy)
    shown["Most uncertain images"] = ranked[::-1][:_SHOWN_EXTREMES]
    shown["Least uncertain images"] = ranked[:_SHOWN_EXTREMES]
    return {title: [_exhibit(evaluation, one, results[one]) for one in images] for title, images in shown.items()}


def _exhibit(evaluation: Evaluation, image: GroupedImage, result: Result) -> tuple[str, list[str], str]:
    file = io.BytesIO()
    Image.fromarray(load_input_image(image.example.path, _THUMBNAIL).pixels).save(file, "JPEG", quality=85)
    return image.example.name, _caption(evaluation, image.example.label, result), _data_url("jpeg", file)


def _caption(evaluation: Evaluation, label: str, result: Result) -> list[str]:
    """Return what the data and the model say. Of an unfit or unfamiliar picture, the model says only why."""
    titles = {class_key(name): title for name, title in evaluation.titles.items()}
    lines = [f"Recorded as: {titles.get(class_key(label), label)}"]
    if faults := faults_of_the_picture(result):
        return [*lines, f"Verdict: {result.verdict}", *(PLAIN_WORDS[reason] for reason in faults)]
    verdict, figures = str(result.verdict), f"Entropy {result.entropy:.2f}"
    if evaluation.critical and result.risk is not None:
        figures += f", risk {summary.percent(result.risk)}"
        if not result.reasons:
            verdict += ", as critical and not cleared" if result.label in evaluation.critical else ", and so cleared"
    return [*lines, f"The model's label: {evaluation.titles[result.label]}", f"Verdict: {verdict}", figures]


def _embedded(figure: Figure) -> dict[str, object]:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return {"source": _data_url("svg+xml", file), "width": round(figure.get_figwidth() * 96)}


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
