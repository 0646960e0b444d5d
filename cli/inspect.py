"""`edge-uq inspect`"""

from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.bundle.store import SIGNATURE_FILE, Bundle
from edge_uq.cli import options
from edge_uq.cli.options import option
from edge_uq.cli.output.console import columns, printable
from edge_uq.decision.ood_scores import Distances
from edge_uq.decision.thresholds import CONFIDENCE_LEVEL, Calibration, PromisedGroup
from edge_uq.decision.verdict import method_calibration
from edge_uq.errors import BackendError
from edge_uq.runtime.diagnosis import Outcome, check_backends, machine_versions
from edge_uq.sampling.methods import MAX_T, Method, check_samples


def inspect(
    bundle: Annotated[
        Path | None, typer.Argument(metavar="BUNDLE", help="Default: your one under ./models, or the shipped one.")
    ] = None,
    trust: options.Trust = None,
    method: options.RunMethod = None,
    samples: Annotated[int, option("N", "Default: the largest.", "--T", "-T", show_default=False)] = MAX_T,
    check: Annotated[
        bool, option(None, "Instead, self-test each installed back end; exit with 1 if one fails.", "--check")
    ] = False,
    threads: options.Threads = None,
) -> None:
    """Check a bundle's files, and show what it holds and how it is calibrated.

    Example: edge-uq inspect models/reference-both --method tta --T 16
    """
    check_samples(samples)
    opened = Bundle.open(bundle or locations.default_bundle(), trust)
    if check:
        return _check(opened)
    manifest = opened.manifest
    shown = manifest.check_method(method)
    if cause := refers_everything(opened, shown):
        print(printable(f"This bundle accepts nothing: {cause}."), end="\n\n")
    rows = [
        ("model", manifest.name),
        ("version", manifest.version or "-"),
        ("made by", f"{manifest.made_by}, format version {manifest.format_version}"),
        ("made at", f"{manifest.created:%Y-%m-%d %H:%M:%S %Z}" if manifest.created else "-"),
        ("made from", str(manifest.parent or "-")),
        ("SHA-256", manifest.sha256),
        ("signature", _signature(opened)),
        ("classes", ", ".join(_with_title(name, manifest.title(name)) for name in manifest.classes)),
        ("methods", ", ".join(manifest.methods)),
        (
            "input",
            f"{manifest.input}; views of {manifest.views.size} px" if manifest.views.size else str(manifest.input),
        ),
        ("precision", _precisions(opened)),
    ]
    for network in manifest.networks:
        made = ", ".join(f"{name} {fact}" for name, fact in network.provenance.items() if name != "weights_sha256")
        rows.append(("network", f"{made}, dropout {', '.join(f'{mask.rate:g}' for mask in network.masks) or 'none'}"))
    rows += [("against FP32", f"with {method}, {found}") for method, found in manifest.agreement.items()]
    for engine, variant in manifest.variants.items():
        rows += [(f"{engine} against FP32", f"with {method}, {found}") for method, found in variant.agreement.items()]
    print(columns(rows))
    for name in (None, *manifest.variants):
        title = f"Calibration of the {name} graphs" if name else "Calibration"
        for backend, (calibration, distances) in opened.variant(name).calibrations.items():
            print(f"\n{title} on {printable(calibration.build or backend)}: {_origin(calibration)}")
            print(f"{printable(promise(calibration))}\n")
            print(_overview(calibration, distances, samples))
            if name is None and calibration.of_method(shown):
                print(_details(calibration, shown, samples, manifest.classes))


def _signature(bundle: Bundle) -> str:
    if bundle.trusted:
        return "made by a trusted key"
    return "not checked; give --trust" if (bundle.folder / SIGNATURE_FILE).exists() else "none"


def _with_title(name: str, title: str) -> str:
    return name if title == name else f"{name} ({title})"


def _precisions(bundle: Bundle) -> str:
    others = [f"{variant.precision} on {name}" for name, variant in bundle.manifest.variants.items()]
    return "; ".join([bundle.manifest.precision, *others])


def _check(bundle: Bundle) -> None:
    model = f"{bundle.manifest.name}, {_precisions(bundle)}, in {bundle.folder}"
    print(columns([*machine_versions().items(), ("model", model)]), end="\n\n", flush=True)
    outcomes = {}
    # Each is printed as it ends, since TensorRT's first build takes minutes.
    for name, found in check_backends(bundle):
        outcomes[name] = found.outcome
        versions = f" ({found.versions})" if found.versions else ""
        print(printable(f"{name}: {found.outcome}{versions}"), flush=True)
        if found.cause:
            print(f"  {printable(found.cause)}", flush=True)
    if failed := [name for name, outcome in outcomes.items() if outcome is Outcome.FAILED]:
        raise BackendError(f"installed but not working: {', '.join(failed)}")
    if Outcome.PASSED not in outcomes.values():
        raise BackendError("no back end is installed; in the edge-uq folder, run: pip install '.[cpu]'")


def summary(bundle: Bundle) -> str:
    """Return one line on a bundle that has just been written."""
    manifest = bundle.manifest
    calibration, _ = bundle.calibration(next(iter(manifest.calibrations), "cpu"))
    start = f"{manifest.name} serves {', '.join(manifest.methods)}"
    if refers_everything(bundle, manifest.methods[0]):
        start = f"{manifest.name} accepts nothing; it serves {', '.join(manifest.methods)}"
    if manifest.agreement:
        start += f"; in {manifest.precision} against FP32, {next(iter(manifest.agreement.values()))}"
    if calibration is None:
        return f"{start}; not calibrated"
    return f"{start}; calibration {_origin(calibration)}; critical: {', '.join(calibration.policy.critical) or 'none'}"


def refers_everything(bundle: Bundle, method: Method) -> str | None:
    """Return why the bundle accepts nothing with this method at its default sampling, if that is so."""
    calibration, _ = bundle.calibration(next(iter(bundle.manifest.calibrations), "cpu"))
    if calibration is None or not calibration.of_method(method):
        return "it is not calibrated; run `edge-uq calibrate` on labelled images"
    fitted, _ = method_calibration(calibration, method, None if method in calibration.adaptive else MAX_T)
    return calibration.why_nothing_is_accepted(fitted)


def promise(calibration: Calibration) -> str:
    """Return what the calibration promises, and on how many lesions, in a few sentences."""
    policy, groups = calibration.policy, calibration.promised
    promises, notes = [], []
    if policy.max_error is not None:
        error = f"at most {100 * policy.max_error:g}% of accepted answers are wrong"
        if policy.sensitivity is None:
            return (
                f"It was fitted image by image so that {error}. It promises neither that limit nor a sensitivity; "
                "`edge-uq calibrate` fits both by lesion."
            )
        promises.append(f"{error} ({calibration.lesions or sum(calibration.class_counts)} lesions)")
    named = [f"{' + '.join(group.classes)} ({group.lesions} lesions{_whose(group, calibration)})" for group in groups]
    if not groups or policy.sensitivity is None:
        notes.append("No class is critical.")
    elif groups[-1].max_cleared is None:
        notes.append(f"Nothing is cleared: {named[-1]} is too few for a sensitivity of {policy.sensitivity:g}.")
    else:
        cleared = f"{100 - 100 * policy.sensitivity:.4g}%"
        promises.append(f"at most {cleared} of the lesions of each of {', '.join(named)} are cleared")
    if len(promises) > 1:
        notes.append(f"That confidence is for each promise; both hold together with {2 * CONFIDENCE_LEVEL - 1:.0%}.")
    if policy.rules_out:
        notes.append("`accept` means that the critical classes are ruled out; the label is advice.")
    if calibration.lesions is None:
        notes.append("Each image was counted as a lesion, since its run does not say which show the same one.")
    else:
        notes.append(
            f"Its {sum(calibration.class_counts)} images were counted as {calibration.lesions} lesions. An image "
            "without a lesion or patient id counts as one of its own; if such images share lesions, less is assured."
        )
    stated = [f"With {CONFIDENCE_LEVEL:.0%} confidence, {', and '.join(promises)}."] if promises else []
    return " ".join([*stated, *notes])


def _whose(group: PromisedGroup, calibration: Calibration) -> str:
    if calibration.maker is None:
        return ""
    return " of the maker's" if group.of_maker else " of this site's"


def _origin(calibration: Calibration) -> str:
    origin = f"{'inherited from' if calibration.inherited else 'measured on'} {sum(calibration.class_counts)} images"
    return f"{origin} of another camera, so every image is referred" if calibration.new_camera else origin


def _shown_samples(calibration: Calibration, method: Method, samples: int) -> int:
    return min(samples, len(calibration.of_method(method)))


def _overview(calibration: Calibration, distances: Distances, samples: int) -> str:
    policy = calibration.policy
    limits = ", ".join(f"{name} {limit:.4g}" for name, limit in calibration.distance_thresholds.items())
    learnt = dict.fromkeys(distances.check.reasons if distances.check else ())
    facts = [
        ("critical classes", ", ".join(policy.critical) or "none"),
        ("error limit", f"{policy.max_error:g} of accepted images" if policy.max_error else "none"),
        ("prevalence", f"{policy.prevalence:g}" if policy.prevalence else "as in the calibration images"),
        ("sensitivity", f"{policy.sensitivity:g}" if policy.sensitivity else "none promised"),
        ("OOD thresholds", limits + (f", and {calibration.ood_measure}" if calibration.ood_measure else "")),
        (
            "quality thresholds",
            ", ".join(f"{n} {abs(limit):.3g}" for n, limit in calibration.quality_thresholds.items()) or "-",
        ),
        ("correction", "learnt from these images" if distances.correction else "none"),
        ("learnt checks", ", ".join(reason for reason in learnt if reason not in policy.disabled_checks) or "-"),
        ("checks turned off", ", ".join(policy.disabled_checks) or "-"),
    ]
    table = [
        ("method", "T", "ECE", "accepts from", "clears under", "accepted", "wrong", "OOD thresholds of the measures")
    ]
    no_threshold = "-" if policy.rules_out else "never"
    fixed = [(method, _shown_samples(calibration, method, samples)) for method in calibration.by_method]
    for method, count in [*fixed, *((method, None) for method in calibration.adaptive)]:
        fitted, _ = method_calibration(calibration, method, count)
        table.append(
            (
                method,
                str(count or "adaptive"),
                f"{fitted.ece:.3f}",
                no_threshold if fitted.accept_threshold is None else f"{fitted.accept_threshold:.3f}",
                "-" if fitted.risk_threshold is None else f"{fitted.risk_threshold:.3g}",
                str(fitted.accepted),
                str(fitted.accepted_wrong),
                ", ".join(f"{name} {limit:.3g}" for name, limit in fitted.ood_thresholds.items()),
            )
        )
    return f"{columns(facts, '  ')}\n\n{columns(table, '  ')}"


def _details(calibration: Calibration, method: Method, samples: int, classes: tuple[str, ...]) -> str:
    fitted, _ = method_calibration(calibration, method, samples)
    sets = [("class", "images", "in the conformal set from")] + [
        (name, str(count), f"{threshold:.4f}" if threshold else "always")
        for name, count, threshold in zip(classes, calibration.class_counts, fitted.conformal_thresholds, strict=True)
    ]
    bins = [("ECE bin", "images", "confidence", "accuracy")] + [
        (
            f"{low / 10:.1f}-{(low + 1) / 10:.1f}",
            str(b.count),
            *("-" if v is None else f"{v:.3f}" for v in (b.confidence, b.accuracy)),
        )
        for low, b in enumerate(fitted.bins)
    ]
    title = printable(f"{method} at T={_shown_samples(calibration, method, samples)}")
    return f"\n{title}\n{columns(sets, '  ')}\n\n{columns(bins, '  ')}"
