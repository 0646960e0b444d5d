import numpy as np
from drawn import write_set

from edge_uq.calibration.fitting.by_collection import loosest
from edge_uq.calibration.fitting.measurement import CalibrationImages, CalibrationOutputs, measure
from edge_uq.calibration.fitting.screening import fit_screening
from edge_uq.data.datasets import read_labelled
from edge_uq.data.grouping import group_images
from edge_uq.decision.quality import CHECKS
from edge_uq.decision.thresholds import Policy
from edge_uq.progress import silent
from edge_uq.sampling.methods import Method


def test_a_small_collection_only_counts_towards_the_whole():
    scores, collections = np.repeat([1.0, 2, 9], [300, 100, 99]), np.repeat([0, 1, 2], [300, 100, 99])
    assert loosest(np.median, scores, collections) == 2
    assert loosest(np.median, scores, None) == 1


def test_the_least_usual_clinic_does_not_get_all_the_false_alarms_of_the_image_distance():
    scores = np.r_[np.linspace(0, 100, 1800), np.linspace(50, 150, 200)]
    collections, distances = np.repeat([0, 1], [1800, 200]), dict.fromkeys(("lesion", "image"), scores)
    held = CalibrationOutputs({}, np.zeros(2000, int), np.arange(2000), distances, collections=collections)
    thresholds = fit_screening(held, Policy(critical=())).distance_thresholds
    assert (scores[1800:] > thresholds["image"]).mean() <= 0.01
    assert 0.025 < (scores > thresholds["lesion"]).mean() <= 0.03


def test_only_a_network_that_was_trained_on_darker_skin_is_given_dark_pictures(predictor, tmp_path):
    images = group_images(read_labelled(write_set(tmp_path, {"mel": 12, "nv": 12}, 2000)))
    strict, wide = (
        measure(predictor.sampler, CalibrationImages(images, darker_skin=taught), [Method.SINGLE], 1, silent).outputs
        for taught in (False, True)
    )
    place = list(CHECKS).index("too-dark")
    halved = strict.quality[:, place] / 2
    assert (halved > strict.quality_thresholds[place]).all()
    assert (halved < wide.quality_thresholds[place]).all()
