"""A maker's model at a site: on simulated outputs, and through the commands."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from drawn import blob, write_set
from scipy import special, stats

from edge_uq import Method, Predictor
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.calibration import metrics
from edge_uq.calibration.fitting.adaptation import adapted
from edge_uq.calibration.fitting.fit import fit_calibration
from edge_uq.calibration.fitting.measurement import CalibrationOutputs, Measurement
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.decision.ood_scores import Distances
from edge_uq.decision.thresholds import calibrated
from edge_uq.decision.verdict import AcceptRule
from edge_uq.export import write_standalone

CLASSES = ["bcc", "mel", "nv"]
POLICY = make_policy(CLASSES, None)


def clinic(seed, counts, cue=0.0):
    """The network tells the classes apart fairly well. One of its features also shows melanoma, by `cue`."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(3), counts)
    probabilities = special.softmax(1.5 * (np.diag([3, 1.6, 1.6])[labels] + rng.normal(size=(len(labels), 3))), axis=1)
    features = rng.normal(size=(len(labels), 20)) + cue * np.outer(labels == 1, np.eye(20)[0])
    held = CalibrationOutputs({Method.SINGLE: probabilities[:, None]}, labels, np.arange(len(labels)), {})
    return Measurement(held, Distances({}), features.astype(np.float32))


MAKER = fit_calibration(clinic(0, [300, 300, 600]).outputs, CLASSES, POLICY)


def at_site(site, earlier=MAKER, policy=POLICY):
    site = adapted(site, CLASSES, policy)
    return fit_calibration(site.outputs, CLASSES, policy, None, earlier), site.distances.correction


def decisions(calibration, correction, field):
    (fitted,) = calibration.by_method[Method.SINGLE]
    shift = correction(field.features) if correction else None
    probabilities, barred = calibrated(field.outputs.samples[Method.SINGLE][:, 0], shift, calibration, fitted, CLASSES)
    return probabilities, AcceptRule.of(calibration, fitted, CLASSES).apply(probabilities, {}, barred=barred)


def test_a_correction_is_kept_where_the_features_tell_more_and_left_out_where_they_do_not():
    field, site = clinic(9, [0, 3000, 6000], cue=2), clinic(1, [0, 80, 200], cue=2)
    with_it, without = at_site(site), (fit_calibration(site.outputs, CLASSES, POLICY, None, MAKER), None)
    after, before = (
        metrics.auroc(decisions(*one, field)[1].risk, field.outputs.labels == 1) for one in (with_it, without)
    )
    assert after > before + 0.02
    assert sum(at_site(clinic(seed, [0, 80, 200]))[1] is not None for seed in range(10)) <= 1


def test_the_promise_holds_after_adapting_for_the_sites_class_and_for_the_one_that_it_lacks():
    field, broken, cleared = clinic(9, [4000, 4000, 4000], cue=1.5), [], []
    for seed in range(40):
        accepted = decisions(*at_site(clinic(100 + seed, [0, 80, 150], cue=1.5)), field)[1].accepted
        bcc, mel, nv = (accepted[field.outputs.labels == label].mean() for label in range(3))
        assert bcc <= 0.05
        broken.append(mel > 0.05)
        cleared.append(nv)
    assert stats.binomtest(sum(broken), 40, 0.1, "greater").pvalue > 0.05
    assert np.mean(cleared) > 0.4


def test_a_class_that_the_site_lacks_keeps_the_makers_probability_through_two_calibrations():
    field = clinic(9, [200, 200, 200], cue=2)
    first = at_site(clinic(1, [0, 80, 200], cue=2))
    for site in (first, at_site(clinic(2, [3, 80, 200], cue=2), first[0])):
        np.testing.assert_allclose(decisions(*site, field)[0][:, 0], decisions(MAKER, None, field)[0][:, 0], atol=1e-9)
        assert [(*group.classes, group.lesions, group.of_maker) for group in site[0].promised] == [
            ("mel", 80, False),
            ("bcc", 300, True),
        ]


@pytest.mark.parametrize(("counts", "sensitivity"), [([0, 20, 200], 0.95), ([0, 150, 200], 0.98)])
def test_the_makers_evidence_clears_nothing_alone_or_beyond_its_own_sensitivity(counts, sensitivity):
    site = at_site(clinic(1, counts), policy=make_policy(CLASSES, None, sensitivity=sensitivity))
    assert not decisions(*site, clinic(9, [0, 0, 500]))[1].accepted.any()
    assert "too few" in site[0].why_nothing_is_accepted(site[0].by_method[Method.SINGLE][0])


def test_an_adapted_bundle_keeps_its_graphs_and_gives_one_answer_on_every_path(bundle, cli, tmp_path):
    # To this site, what the maker calls a keratosis is a melanoma.
    site = write_set(tmp_path / "site", {"bkl": 30, "nv": 30}, 2000)
    (site / "bkl").rename(site / "mel")
    plain, corrected = (
        calibrate(site, bundle.folder, tmp_path / str(adapt), T=4, adapt=adapt) for adapt in (False, True)
    )
    assert (plain.calibration("cpu")[1].correction, bool(corrected.calibration("cpu")[1].correction)) == (None, True)
    assert all(corrected.manifest.files[name] == bundle.manifest.files[name] for name in bundle.manifest.graph_files)
    assert "mel (30 lesions of this site's)" in cli("inspect", corrected.folder).out
    predictor, images = Predictor(corrected.folder), [blob(label, 1001, 32) for label in ("bkl", "mel", "nv")]
    session = open_session(write_standalone(corrected.folder, tmp_path / "one.onnx", T=4), CPU)
    verdicts = json.loads(session.get_modelmeta().custom_metadata_map["verdicts"])
    for image, result in zip(images, predictor.predict_many(images), strict=True):
        assert result == predictor.predict(image) == predictor.explain(image).result
        probabilities, (verdict,) = session.run(["probabilities", "verdict"], {"image": image})
        fixed = predictor.predict(image, T=4)
        assert (probabilities, verdicts[verdict]) == (
            pytest.approx(list(fixed.probabilities.values()), abs=1e-3),
            fixed.verdict,
        )


def test_the_how_to_page_leads_from_the_alarm_to_a_checked_bundle(bundle, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bundle.folder, "maker-bundle")
    for name, count, seed in (("clinic", 30, 2000), ("held-back", 15, 3000), ("field-images", 8, 4000)):
        write_set(tmp_path / name, {"mel": count, "nv": count}, seed, camera=(0.8, 0.85, 0.9))
    page = (Path(__file__).parents[3] / "docs" / "new-camera.md").read_text()
    lines = [line for code in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) for line in code.splitlines()]
    assert len(lines) == 7
    for line in lines:
        command, _, on_alarm = line.partition(" || ")
        finished = cli(*shlex.split(command)[1:])
        assert finished.status == bool(on_alarm), (line, finished.out, finished.err)
