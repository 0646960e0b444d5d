"""What must hold for any input. The examples are seeded, in conftest.py."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from edge_uq import BundleError
from edge_uq.bundle.manifest import read_manifest, write_manifest
from edge_uq.calibration import conformal, metrics, risk_control
from edge_uq.decision import thresholds, uncertainty
from edge_uq.decision.ood_scores import uncertainty_scores
from edge_uq.safe_csv import csv_line
from edge_uq.sampling.stopping import StoppingRule
from edge_uq.views import DIMENSIONS, ViewRanges, make_views, render

shares = st.one_of(st.floats(0, 1, allow_subnormal=False), st.sampled_from(np.arange(11) / 10))


@st.composite
def sample_sets(draw, count=None):
    weights = draw(arrays(float, (count or draw(st.integers(2, 12)), draw(st.integers(2, 5))), elements=shares))
    weights[weights.sum(axis=1) < 1e-6, 0] = 1
    return weights / weights.sum(axis=1, keepdims=True)


answers = st.lists(st.tuples(shares, st.booleans()), min_size=1, max_size=120).map(
    lambda pairs: tuple(map(np.array, zip(*pairs, strict=True)))
)


@given(sample_sets())
def test_the_measures_are_bounded_and_do_not_depend_on_the_samples_order(samples):
    scores = uncertainty_scores(samples)
    assert 0 <= uncertainty.mutual_information(samples) <= scores["entropy"] + 1e-12 <= np.log(samples.shape[1]) + 1e-9
    assert 0 <= scores["variance"] <= 0.25
    assert 0 <= scores["bhattacharyya"] <= 1
    for name in ("entropy", "variance"):
        assert uncertainty_scores(samples[::-1, ::-1])[name] == pytest.approx(scores[name], abs=1e-12)
    assert uncertainty.mutual_information(samples[[0, 0, 0]]) == pytest.approx(0, abs=1e-12)


@given(answers)
def test_every_answer_falls_into_one_of_ten_bins_that_holds_its_confidence(given_answers):
    confidence, right = given_answers
    bins = metrics.reliability(confidence, right)
    assert (len(bins), sum(one.count for one in bins)) == (10, len(right))
    assert all(low / 10 - 1e-9 <= one.confidence <= (low + 1) / 10 + 1e-9 for low, one in enumerate(bins) if one.count)
    assert abs(confidence.mean() - right.mean()) - 1e-9 <= metrics.ece(confidence, right) <= 1


@given(answers, st.floats(0.02, 0.6))
def test_the_acceptance_threshold_keeps_its_bound(given_answers, most):
    confidence, right = given_answers
    if (least := risk_control.accept_threshold(confidence, right, most)) is not None:
        accepted = confidence >= least
        assert least >= 0.5
        assert risk_control.error_bound((accepted & ~right).sum(), accepted.sum()) <= most


@given(answers, st.floats(0.001, 0.5))
def test_an_upper_limit_flags_no_more_than_its_rate(given_answers, rate):
    scores, _ = given_answers
    assert (scores > conformal.upper_threshold(scores, rate)).mean() <= rate


@given(sample_sets(), st.floats(0.1, 5), st.floats(-5, 5))
def test_rescaling_gives_probabilities_and_the_label_is_always_in_the_set(samples, slope, offset):
    rescaled = thresholds.rescale(samples, slope, offset * np.arange(samples.shape[1]))
    np.testing.assert_allclose(rescaled.sum(axis=1), 1)
    label = samples.argmax(axis=1)
    assert thresholds.prediction_sets(rescaled, label, np.ones(samples.shape[1]))[np.arange(len(label)), label].all()


@given(sample_sets(48))
def test_where_sampling_stops_depends_on_no_later_sample(samples):
    rule = StoppingRule.up_to(48)
    (count,) = rule.counts(samples[None])
    samples[count:] = samples[count:, ::-1]
    assert rule.counts(samples[None]) == count


view_ranges = st.builds(
    ViewRanges,
    scale=st.tuples(st.floats(0.1, 0.5), st.floats(0.5, 1.2)),
    ratio=st.floats(1, 2),
    rotation=st.floats(0, 180),
    **dict.fromkeys(("shift", "brightness", "contrast", "saturation", "hue"), st.floats(0, 0.5)),
)


@given(view_ranges, arrays(float, (3, DIMENSIONS), elements=shares), st.integers(0, 255))
def test_a_view_has_an_area_in_its_range_stays_in_range_and_keeps_grey_grey(ranges, uniform, level):
    views = make_views(ranges, uniform)
    area = np.abs(np.linalg.det(views.affine[:, :, :2]))
    assert ((ranges.scale[0] - 1e-4 <= area) & (area <= ranges.scale[1] + 1e-4)).all()
    drawn = render(np.full((16, 16, 3), level, np.uint8), views)
    assert -1e-3 <= drawn.min() <= drawn.max() <= 255.001
    assert np.ptp(drawn, axis=(1, 2, 3)).max() < 0.01


@given(st.text(), st.lists(st.text(), min_size=2, max_size=4), view_ranges, st.data())
def test_a_manifest_comes_back_whole_and_a_changed_byte_never_changes_it(
    bundle, tmp_path_factory, name, classes, views, data
):
    folder = tmp_path_factory.mktemp("manifest")
    manifest = bundle.manifest.model_copy(update={"name": name, "classes": tuple(classes), "views": views})
    write_manifest(folder, manifest)
    stored = read_manifest(folder)
    assert stored.model_copy(update={"sha256": manifest.sha256}) == manifest
    contents = bytearray((folder / "manifest.json").read_bytes())
    contents[data.draw(st.integers(0, len(contents) - 1))] ^= data.draw(st.integers(1, 255))
    (folder / "manifest.json").write_bytes(contents)
    try:
        assert read_manifest(folder) == stored
    except BundleError as error:
        assert "manifest.json" in str(error)


@given(st.text(st.sampled_from('=+-@;," \t\n\r\x1b\x9ba')))
def test_no_cell_begins_a_formula_with_either_separator(text):
    line = csv_line([text, "x"])
    assert line[:-1].isprintable()
    for separator in ",;":
        cells = next(csv.reader([line], delimiter=separator))
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)
