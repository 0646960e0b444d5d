import csv
import json
import shutil

import numpy as np
import pytest
import torch
from drawn import blob, centre_square, input_spec

from edge_uq import BundleError, UsageError
from edge_uq.data.datasets import class_numbers, read_labelled
from edge_uq.names import Split
from edge_uq.progress import silent
from edge_uq.training import linear_probe, pipeline
from edge_uq.training.batches import ImageSet, epoch_batches
from edge_uq.training.networks import build
from edge_uq.training.pipeline import train, training_labels
from edge_uq.training.recipes import COMBALIA, FINETUNE, GE
from edge_uq.training.runs import Run
from edge_uq.training.trainer import rate_factor
from edge_uq.views import ViewRanges, plain_view


def test_it_learns(run):
    assert run.record.history[-1].stopping_score > 0.95
    assert [len(run.record.split[part]) for part in Split] == [448, 42, 70, 140]


def test_training_and_the_runtime_see_the_same_thing_in_a_file(run, data, predictor):
    example = read_labelled(data)[0]
    squares = ImageSet.load([example], np.zeros(1, int), input_spec(32), silent)
    np.testing.assert_array_equal(squares.pixels[0], centre_square(example.path, 32))
    with torch.no_grad():
        expected = run.network()(squares.draw(np.zeros(1, int), plain_view(run.record.recipe.views))).softmax(1)[0]
    found = predictor.predict(example.path, method="single").raw_probabilities
    assert list(found.values()) == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(("loss", "noise_model"), [("ce", None), ("bsm", "linear-probe"), ("bsm", "beta-mixture")])
def test_a_resumed_run_ends_with_the_same_weights(small_data, tiny_recipe, tmp_path, monkeypatch, loss, noise_model):
    monkeypatch.setattr(linear_probe, "_MIN_IMAGES", 10)
    recipe = tiny_recipe.changed(epochs=3, loss=loss, noise_model=noise_model, label_noise=0.1)
    started = []

    def dying(items, description):
        started.append(description)
        if description == "Epoch 3/3" and started.count(description) == 1:
            raise KeyboardInterrupt
        return items

    with pytest.raises(KeyboardInterrupt):
        train(small_data, tmp_path / "cut", recipe, dying)
    with pytest.raises(BundleError, match="resume"):
        Run.open(tmp_path / "cut").network()
    resumed = train(small_data, tmp_path / "cut", recipe, dying)
    assert started.count("Epoch 1/3") == 1
    assert resumed.record.weights_sha256 == train(small_data, tmp_path / "whole", recipe).record.weights_sha256
    other = train(small_data, tmp_path / "other", recipe.changed(seed=1)).record
    assert other.weights_sha256 != resumed.record.weights_sha256
    assert other.split == resumed.record.split


def test_nothing_is_overwritten(run, data, small_data, tiny_recipe, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    for arguments, cause in [
        ((data, copy, tiny_recipe.changed(epochs=1)), r"other settings \(epochs\)"),
        ((small_data, copy, tiny_recipe), "other images"),
        ((small_data, data, tiny_recipe), "not a run"),
    ]:
        with pytest.raises(UsageError, match=cause):
            train(*arguments)
    assert train(data, copy, tiny_recipe).record == run.record


def test_early_stopping_keeps_the_best_epoch(small_data, tmp_path):
    recipe = COMBALIA.changed(arch="test_efficientnet", pretrained=False, size=32, epochs=40, patience=2)
    record = train(small_data, tmp_path / "run", recipe).record
    ranks = [(epoch.stopping_score, -epoch.stopping_loss) for epoch in record.history]
    assert record.kept_epoch == ranks.index(max(ranks)) + 1 == len(ranks) - 2


def test_a_stored_run_that_names_no_noise_model_had_the_beta_mixture(run, data, tiny_recipe, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    fields = json.loads((copy / "run.json").read_text())
    del fields["recipe"]["noise_model"]
    (copy / "run.json").write_text(json.dumps(fields | {"format_version": 3}))
    assert Run.open(copy).record.recipe.noise_model == "beta-mixture"
    assert train(data, copy, tiny_recipe).record.weights_sha256 == run.record.weights_sha256
    with pytest.raises(UsageError, match="noise_model"):
        train(data, copy, tiny_recipe.changed(loss="bsm"))


@pytest.mark.parametrize(("noise_model", "pretrained"), [("linear-probe", True), ("beta-mixture", False)])
def test_a_bsm_run_lists_the_flipped_labels(run, data, tiny_recipe, tmp_path, monkeypatch, noise_model, pretrained):
    if pretrained:  # The tiny run stands in for timm's weights.
        network = run.network()
        network.body.reset_classifier(2)
        monkeypatch.setattr(pipeline, "build", lambda *_, **__: network)
    recipe = tiny_recipe.changed(loss="bsm", label_noise=0.2, train_fraction=0.5, excluded_classes=["bkl"], epochs=12)
    record = train(data, tmp_path / "run", recipe.changed(noise_model=noise_model, pretrained=pretrained)).record
    assert (record.history[0].doubted > 0) == pretrained
    examples = [example for example in read_labelled(data) if example.name in record.split[Split.TRAIN]]
    changed = training_labels(examples, record.classes, recipe) != class_numbers(examples, record.classes)
    flipped = {example.name for example, is_flipped in zip(examples, changed, strict=True) if is_flipped}
    with (tmp_path / "run" / "doubted-labels.csv").open() as file:
        doubted = {row["image"] for row in csv.DictReader(file)}
    assert (record.classes, len(examples), len(flipped)) == (("mel", "nv"), 160, 32)
    assert len(doubted & flipped) >= 0.9 * len(doubted)
    # With so few images, the probe errs towards keeping a label.
    assert len(doubted & flipped) >= (0.5 if pretrained else 0.85) * len(flipped)


def test_only_a_robust_recipe_spoils_pictures_and_it_says_which(tiny_recipe):
    images, chosen = ImageSet(blob("nv", 1)[None], np.zeros(1, int)), np.zeros(400, int)
    still = tiny_recipe.changed(views=ViewRanges())
    assert not images.augmented(chosen, still, np.random.default_rng(0))[1].any()
    views, spoilt = images.augmented(chosen, still.changed(robust=True), np.random.default_rng(0))
    assert 0.22 < (spoilt > 0).mean() < 0.34
    assert spoilt.max() == 1
    untouched = np.abs(views.numpy() - images.pixels[0]).max(axis=(1, 2, 3)) < 1
    assert untouched[spoilt == 0].mean() > 0.3
    assert not untouched[spoilt == 1].any()


def test_schedules_by_hand():
    assert [rate_factor(COMBALIA, done) for done in (0, 5, 10, 15)] == pytest.approx([1, 0.5, 1, 0.5])
    assert [rate_factor(GE, done) for done in (0.9, 1, 2.5)] == pytest.approx([1, 0.95, 0.95**2])
    assert [rate_factor(FINETUNE.changed(epochs=10), done) for done in (0, 1, 10)] == pytest.approx([0.04, 1, 0])


def test_balanced_batches_draw_each_class_equally():
    labels = np.repeat([0, 1, 2], [270, 25, 5])
    drawn = np.concatenate(epoch_batches(labels, 32, 0, np.random.default_rng(0)))
    assert np.bincount(labels[drawn]).tolist() == [100, 100, 100]
    labels = np.repeat([0, 1], [320, 80])
    drawn = np.concatenate(epoch_batches(labels, 32, 0.5, np.random.default_rng(0)))
    assert np.bincount(labels[drawn]) == pytest.approx([267, 133], abs=1)


def test_frozen_stages_keep_their_weights_and_statistics(tiny_recipe):
    network = build(tiny_recipe, 3, pretrained=False)
    network.freeze(4)
    before = {name: value.clone() for name, value in network.state_dict().items()}
    network.train()(255 * torch.rand(4, 32, 32, 3)).sum().backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    changed = {name for name, value in network.state_dict().items() if not torch.equal(value, before[name])}
    assert {"body.bn2.running_mean", "body.blocks.2.0.conv_exp.weight"} <= changed
    assert not [name for name in changed if name.startswith(("body.conv_stem", "body.bn1", "body.blocks.1"))]
