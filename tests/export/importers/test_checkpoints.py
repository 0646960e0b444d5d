import argparse
import collections
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from edge_uq.errors import EdgeUQError, UsageError
from edge_uq.export.importers.checkpoints import from_checkpoint
from edge_uq.export.importers.class_names import stored_class_names
from edge_uq.export.importers.description import ModelDescription

CLASSES = ("nv", "mel", "bkl")
IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


class AttributeDict(dict):
    """As Lightning stores its hyperparameters."""


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def network(seed=0, **options):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=3, **options).eval()


OWN, OTHER = network(), network(1)


@pytest.fixture
def load(tmp_path):
    def loaded(stored, **asked):
        torch.save(stored, tmp_path / "own.pt")
        return from_checkpoint(
            tmp_path / "own.pt", ModelDescription(**{"arch": "test_resnet", "classes": CLASSES} | asked)
        )

    return loaded


def same(loaded, module):
    return torch.equal(loaded.network.eval()(IMAGES), module.eval()(IMAGES))


def test_what_training_stored_beside_the_weights_is_no_obstacle_and_runs_no_code(load, tmp_path, caplog):
    caplog.set_level("INFO")
    stored = {
        "state_dict": OWN.state_dict(prefix="model.module.") | {"criterion.weight": torch.ones(3)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
        "best_acc1": torch.tensor(0.9),
        "hyper_parameters": AttributeDict(folder=Path("data"), counts=collections.defaultdict(int, a=1), temperature=4),
        "scores": [np.float64(0.5), np.arange(3)],
        "hook": Writes(tmp_path / "ran"),
    }
    assert same(load(stored), OWN)
    assert not (tmp_path / "ran").exists()
    assert "state_dict.criterion, optimizer_states, best_acc1" in caplog.text


def test_timms_training_arguments_build_the_network_and_describe_its_input(load):
    said = {"img_size": 96, "crop_pct": 0.9, "mean": [0.1, 0.2, 0.3], "std": None, "interpolation": ""}
    args = argparse.Namespace(model="test_resnet", gp="max", drop=0.3, **said)
    loaded = load(
        {"state_dict": OWN.state_dict(), "args": args, "class_to_idx": {"mel": 1, "bkl": 2, "nv": 0}}, arch=None
    )
    assert same(loaded, network(global_pool="max"))
    assert loaded.network.drop_rate == 0.3
    assert loaded.published == ModelDescription(classes=CLASSES, size=(96, 96), crop=0.9, mean=[0.1, 0.2, 0.3])
    with pytest.raises(UsageError, match="saved from test_resnet, but --arch says resnet18"):
        load({"state_dict": OWN.state_dict(), "args": args}, arch="resnet18")


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ({"state_dict": OWN.state_dict(prefix="model.") | {"pixel_mean": torch.ones(3)}}, "pixel_mean"),
        (OWN.state_dict() | {"logit_scale": torch.ones(1)}, "logit_scale"),
        ({"model": OWN.state_dict(), "calibrator": {"bias": torch.ones(3)}}, "calibrator"),
        ({"model": OWN.state_dict(), "temperature": 2.5}, "temperature"),
        ({"model": OWN.state_dict(), "ema": {"shadow_params": list(OTHER.parameters())}}, "ema"),
    ],
)
def test_a_tensor_that_the_network_does_not_take_is_refused_until_it_is_named(load, stored, name):
    with pytest.raises(EdgeUQError, match=f"{name}.*--ignore-tensor"):
        load(stored)
    assert same(load(stored, ignore_tensor=[name]), OWN)


@pytest.mark.parametrize(
    ("stored", "choice"),
    [
        ({"state_dict": OWN.state_dict(), "state_dict_ema": OTHER.state_dict()}, "state_dict_ema"),
        ({"state_dict": OWN.state_dict(prefix="model.") | OTHER.state_dict(prefix="ema.module.")}, "ema"),
    ],
)
def test_a_second_set_of_weights_must_be_chosen_or_passed_over(load, stored, choice):
    with pytest.raises(UsageError, match=f"{choice}.*--weights"):
        load(stored)
    assert same(load(stored, weights=choice), OTHER)


def test_a_whole_pickled_network_is_refused(load):
    with pytest.raises(EdgeUQError, match=r"save model.state_dict\(\) alone"):
        load({"model": OWN})


def test_the_switch_that_rescales_the_input_is_asked_for(load):
    module = torchvision.models.googlenet(num_classes=3, transform_input=True, init_weights=False)
    with pytest.raises(UsageError, match="--transform-input"):
        load(module.state_dict(), arch="googlenet")
    assert load(module.state_dict(), arch="googlenet", transform_input=True).network.transform_input


def test_class_names_in_a_safetensors_file_are_used_and_a_clash_is_refused(tmp_path):
    safetensors.torch.save_file(OWN.state_dict(), path := tmp_path / "a.safetensors", {"classes": json.dumps(CLASSES)})
    assert from_checkpoint(path, ModelDescription(arch="test_resnet")).published.classes == CLASSES
    with pytest.raises(UsageError, match="names its outputs nv, mel, bkl, but --classes says bkl, mel, nv"):
        from_checkpoint(path, ModelDescription(arch="test_resnet", classes=sorted(CLASSES)))


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"label_names": {"2": "bkl", "0": "nv", "1": "mel"}}, CLASSES),
        ({"labels": "nv, mel, bkl"}, CLASSES),
        ({"classes": np.array(CLASSES)}, CLASSES),
        ({"id2label": {0: "crane", 1: "hen", 2: "crane"}}, ("crane (0)", "hen", "crane (2)")),
        ({"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "classes": 2}, None),
    ],
)
def test_class_names_are_read_as_libraries_write_them(record, names):
    assert stored_class_names(record) == names
