"""`edge-uq evaluate`"""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.cli import options
from edge_uq.cli.output import console
from edge_uq.errors import UsageError
from edge_uq.predictor import Predictor
from edge_uq.runtime.registry import BackendName
from edge_uq.storage import check_writable, write_text


def evaluate(
    data: options.Data,
    model: options.Model = None,
    samples: options.Samples = None,
    method: options.RunMethod = None,
    ood: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="Images that should be unfamiliar.")] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help="unseen (the default), all, train, stopping, calibration or test."),
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Give the main figures for each group, as of sex, age or collection."),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="Compare with this bundle, on lesions that neither has met.")
    ] = None,
    corruptions: Annotated[
        bool, typer.Option("--corruptions", help="Score changed and spoilt copies of the pictures too. It is slow.")
    ] = False,
    training_data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The training images, if not in DATA, for the similarity.")
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page to look at.")] = None,
    thumbnails: Annotated[
        bool, typer.Option("--thumbnails", help="Put patients' pictures and file names into the report.")
    ] = False,
    errors: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="List the wrongly accepted images, critical ones first.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write every figure.")] = None,
    save_samples: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Write the raw samples.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Exit with 1 unless this holds, as in 'sensitivity>=0.95'.")
    ] = None,
    seed: options.Seed = 0,
    backend: options.Backend = BackendName.AUTO,
    threads: options.Threads = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    lesion_column: options.LesionColumn = None,
) -> None:
    """Measure a bundle on labelled images. Images that trained or calibrated it are left out.

    Example: edge-uq evaluate clinic/ --by sex --report report.html --require 'sensitivity:low>=0.9'
    """
    from edge_uq.calibration.evaluation import figures, gate, mistakes, robustness, scoring, summary, text

    if report:
        from edge_uq.calibration.evaluation.report import render_report
    elif thumbnails:
        raise UsageError("--thumbnails adds pictures to the report; give --report FILE.html too")
    _check_outputs(
        [(report, (".html", ".htm")), (json_file, (".json",)), (save_samples, (".npz",)), (errors, (".csv",))]
    )
    if errors:
        mistakes.check_replaceable(errors)
    # Many images keep the cores busy without the warm-up's second session.
    predictor = Predictor(model or locations.default_bundle(), backend, warm_up=False)
    other = Predictor(against, backend, warm_up=False) if against else None
    outside, by = [*scoring.outside_names(ood or []), scoring.UNKNOWN_CLASSES], list(dict.fromkeys(by or []))
    requirements = [gate.parse_requirement(rule, predictor, outside, by, other, corruptions) for rule in require or []]
    console.log.info("model %s", predictor.name)
    asked = scoring.Options(
        T=samples,
        method=method,
        seed=seed,
        split=[part.lower() for part in split or ["unseen"]],
        ood=ood or [],
        by=by,
        needed_groups=[one.group for one in requirements if one.group and one.group[1] != gate.EVERY_GROUP],
        against=other,
        keep_samples=bool(save_samples) or any(one.name == figures.SIMILARITY for one in requirements),
        training_data=training_data,
        columns=options.columns(image_column, label_column, lesion_column),
    )
    scored = scoring.score(predictor, data, asked, console.track)
    if save_samples:
        scored.write_samples(save_samples)
    if errors:
        mistakes.write_mistakes(errors, scored)
    measure = partial(robustness.measure, T=samples, method=method, seed=seed, track=console.track)
    found = figures.evaluate(scored, measure(predictor, scored.known.images) if corruptions else ())
    outcomes = gate.check(requirements, found)
    # The files come first, so that a reader who closes the pipe does not cost them.
    if json_file:
        fields = found.model_dump(mode="json") | {"gate": [asdict(outcome) for outcome in outcomes]}
        write_text(json_file, json.dumps(fields, indent=1) + "\n")
    if report:
        write_text(report, render_report(found, scored, requirements, thumbnails))

    if alert := summary.alert(found):
        print(f"{textwrap.fill(console.printable(alert), 100)}\n")
    print("\n".join(map(console.printable, [summary.headline(found), *found.notes])))
    for paragraph in summary.paragraphs(found):
        print(f"\n{textwrap.fill(console.printable(paragraph), 100)}")
    for title, header, cells, footnote in text.tables(found, name_files=True).values():
        if cells:
            print(f"\n{console.printable(title)}\n{console.columns([header, *cells], '  ')}")
        if footnote:
            print(f"  {console.printable(footnote)}")
    if outcomes:
        rows = [("pass" if outcome.passed else "FAIL", outcome.requirement, outcome.found) for outcome in outcomes]
        print(f"\nRelease gate\n{console.columns(rows, '  ')}")
    if failed := [outcome.requirement for outcome in outcomes if not outcome.passed]:
        console.log.error("not met: %s", "; ".join(failed))
        raise typer.Exit(1)


def _check_outputs(outputs: Sequence[tuple[Path | None, tuple[str, ...]]]) -> None:
    """Refuse a file that cannot be written, or whose writing would lose something. Each comes with its suffixes."""
    taken = set()
    for file, suffixes in outputs:
        if file is None:
            continue
        if file.is_dir() or (file.is_file() and file.stat().st_size and file.suffix.lower() not in suffixes):
            raise UsageError(f"{file}: exists and is not a {suffixes[0]} file; choose another name")
        if file.resolve() in taken and (file.is_file() or not file.exists()):
            raise UsageError(f"{file}: named for two outputs; give each a file of its own")
        taken.add(file.resolve())
        check_writable(file)
