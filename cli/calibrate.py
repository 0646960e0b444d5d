"""`edge-uq calibrate`"""

from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.cli import options
from edge_uq.cli.inspect import summary
from edge_uq.cli.output import console
from edge_uq.decision.ood_scores import MEASURES
from edge_uq.runtime.registry import BackendName
from edge_uq.sampling.methods import DEFAULT_T
from edge_uq.storage import only_writer


def calibrate(
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="Where the calibrated copy goes.", show_default=False)],
    model: options.Model = None,
    bundle_version: options.BundleVersion = None,
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="DATA's subfolders are not classes.")] = False,
    adapt: Annotated[bool, typer.Option(help="Learn a correction from the labels, and keep it if it helps.")] = True,
    critical: options.Critical = None,
    max_error: options.MaxError = None,
    sensitivity: options.Sensitivity = None,
    prevalence: options.Prevalence = None,
    no_check: options.NoCheck = None,
    reject: options.Reject = None,
    parzen: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Unlabelled field images, for Parzen-window OOD thresholds.")
    ] = None,
    parzen_measure: Annotated[
        str, typer.Option(metavar="|".join(MEASURES), help="With --parzen: it also sets ood.")
    ] = "variance",
    samples: options.LargestT = DEFAULT_T,
    backend: options.Backend = BackendName.AUTO,
    threads: options.Threads = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    lesion_column: options.LesionColumn = None,
) -> None:
    """Calibrate a bundle on your own images. A plain folder of images refits only what is familiar.

    Example: edge-uq calibrate clinic/labels.csv --model models/reference-both --out clinic-bundle
    """
    from edge_uq.calibration.fitting import recalibrate

    model = model or locations.default_bundle()
    console.log.info("calibrating %s", model)
    with only_writer(out):
        bundle = recalibrate.calibrate(
            data,
            model,
            out,
            unlabelled=unlabelled,
            adapt=adapt,
            critical=critical,
            max_error=options.error_limit(max_error),
            sensitivity=sensitivity,
            prevalence=prevalence,
            no_check=tuple(no_check or ()),
            reject=tuple(reject or ()),
            T=samples,
            parzen=parzen,
            parzen_measure=parzen_measure,
            backend=backend,
            columns=options.columns(image_column, label_column, lesion_column),
            bundle_version=bundle_version,
            track=console.track,
        )
    console.log.info("%s", summary(bundle))
    print(console.printable(str(out)))
