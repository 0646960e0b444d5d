import shutil

import pytest
import torch
from drawn import write_set

from edge_uq import UsageError
from edge_uq.names import Split
from edge_uq.training.initial_run import average_with_initial, continued_recipe, load_initial_weights
from edge_uq.training.networks import build
from edge_uq.training.pipeline import train
from edge_uq.training.runs import Run


def prints(run, split):
    return set(run.record.split[split].values())


def test_it_goes_on_from_the_weights_and_new_lesions_of_known_classes_only_train(cli, run, data, tmp_path):
    more = write_set(tmp_path / "more", {"nv": 30}, 5000)
    assert (
        cli("train", data, more, "--init", run.folder, "--epochs", 1, "--size", 40, "--out", tmp_path / "on").status
        == 0
    )
    continued = Run.open(tmp_path / "on")
    for split in (Split.STOPPING, Split.CALIBRATION, Split.TEST):
        assert prints(continued, split) == prints(run, split)
    assert len(prints(continued, Split.TRAIN) - prints(run, Split.TRAIN)) == 30
    assert (continued.record.recipe.arch, continued.record.recipe.size) == ("test_efficientnet", 40)
    assert continued.record.history[0].stopping_loss < run.record.history[0].stopping_loss / 2
    assert continued.record.initial.weights_sha256 == run.record.weights_sha256


def test_a_site_with_other_classes_is_split_as_usual_and_the_makers_training_images_stay_on_record(run, tmp_path):
    site = write_set(tmp_path / "site", {"nv": 30, "odd": 30}, 5000)
    continued = train(site, tmp_path / "on", continued_recipe(run).changed(epochs=1), initial=run)
    assert continued.record.classes == ("nv", "odd")
    assert all(continued.record.split[split] for split in Split)
    assert prints(run, Split.TRAIN) <= set(continued.record.seen[Split.TRAIN])
    shutil.copytree(continued.folder, tmp_path / "other")
    with pytest.raises(UsageError, match=r"other settings \(init\)"):
        train(site, tmp_path / "other", continued.record.recipe)


def test_each_class_keeps_its_own_row_of_the_last_layer_without_the_rebalancing(run):
    network, old = build(run.record.recipe, 2, pretrained=False), run.network().body.get_classifier()
    load_initial_weights(network, ["new", "MEL"], run)
    new = network.body.get_classifier()
    assert not new.weight[0].any()
    assert torch.equal(new.weight[1], old.weight[1])
    assert new.bias[1].item() == pytest.approx(old.bias[1].item() - run.record.class_offsets[1], abs=1e-6)


def test_another_architecture_is_refused(run):
    other = build(run.record.recipe.changed(arch="test_resnet"), 3, pretrained=False)
    with pytest.raises(UsageError, match="leave --arch out"):
        load_initial_weights(other, run.record.classes, run)


def test_keeping_a_share_of_the_initial_weights_averages_them(run):
    network, old = build(run.record.recipe, 3, pretrained=False), run.network().body.conv_stem.weight
    new = network.body.conv_stem.weight.clone()
    average_with_initial(network, run.record.classes, run, 0.25)
    torch.testing.assert_close(network.body.conv_stem.weight, 0.75 * new + 0.25 * old)
