"""`edge-uq evaluate`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.cli import options
from edge_uq.cli.output import console
from edge_uq.errors import UsageError
from edge_uq.predictor import Predictor
from edge_uq.runtime.registry import BackendName
from edge_uq.storage import write_text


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
    training_data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The training images, if not in DATA, for the similarity.")
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page to look at.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write every figure.")] = None,
    save_samples: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Write the raw samples.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Exit with 1 unless this holds, as in 'ece<=0.05'.")
    ] = None,
    seed: options.Seed = 0,
    backend: options.Backend = BackendName.AUTO,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    lesion_column: options.LesionColumn = None,
) -> None:
    """Measure a bundle on labelled images. Images that trained or calibrated it are left out.

    Example: edge-uq evaluate ham10000/ --ood photos/ --report report.html --require 'ece<=0.05'
    """
    from edge_uq.calibration.evaluation import figures, gate, scoring, tables
    from edge_uq.calibration.evaluation.report import render_report

    for file, suffixes in ((report, (".html", ".htm")), (json_file, (".json",)), (save_samples, (".npz",))):
        if file and (file.is_dir() or (file.is_file() and file.stat().st_size and file.suffix.lower() not in suffixes)):
            raise UsageError(f"{file}: exists and is not a {suffixes[0]} file; choose another name")
    predictor = Predictor(model or locations.default_bundle(), backend)
    outside = [*scoring.outside_names(ood or []), scoring.UNKNOWN_CLASSES]
    requirements = [gate.parse_requirement(text, predictor.classes, outside) for text in require or []]
    console.log.info("model %s", predictor.name)
    scored = scoring.score(
        predictor,
        data,
        T=samples,
        method=method,
        seed=seed,
        split=[part.lower() for part in split or ["unseen"]],
        ood=ood or [],
        training_data=training_data,
        columns=options.columns(image_column, label_column, lesion_column),
        track=console.track,
    )
    if save_samples:
        scored.write_samples(save_samples)
    found = figures.evaluate(scored)
    outcomes = gate.check(requirements, found)

    print("\n".join(map(console.printable, [tables.headline(found), *found.notes])))
    for table in tables.tables(found).values():
        print(f"\n{table.title}\n{console.columns([table.header, *table.rows], '  ')}")
    if outcomes:
        rows = [("pass" if outcome.passed else "FAIL", outcome.requirement, outcome.found) for outcome in outcomes]
        print(f"\nRelease gate\n{console.columns(rows, '  ')}")
    if json_file:
        fields = found.model_dump(mode="json") | {"gate": [asdict(outcome) for outcome in outcomes]}
        write_text(json_file, json.dumps(fields, indent=1) + "\n")
    if report:
        write_text(report, render_report(found, scored, outcomes))
    if failed := [outcome.requirement for outcome in outcomes if not outcome.passed]:
        console.log.error("not met: %s", "; ".join(failed))
        raise typer.Exit(1)
