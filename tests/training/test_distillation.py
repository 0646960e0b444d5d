import shutil

import numpy as np
import pytest
import torch
from drawn import write_set
from torch import nn

from edge_uq import UsageError
from edge_uq.names import Split
from edge_uq.training.depthwise import fast_depthwise
from edge_uq.training.distillation import Distillation, TeacherOutputs
from edge_uq.training.pipeline import train
from edge_uq.training.runs import Run


@pytest.fixture(scope="module")
def teacher(run, tmp_path_factory):
    return Run.open(shutil.copytree(run.folder, tmp_path_factory.mktemp("teacher") / "run"))


def test_the_loss_by_hand():
    loss = Distillation(TeacherOutputs(torch.tensor([[2 * np.log(3), 0], [0, 0]]).float(), torch.eye(2)), 2)
    loss.projection = nn.Identity()
    # The teacher's first image has 3/4 and 1/4 at temperature 2, and its centred features point along (1, -1).
    found = loss(
        torch.tensor(1.0),
        torch.zeros(1, 2),
        torch.tensor([[1.0, 0]]),
        np.array([0]),
        torch.zeros(1),
        torch.tensor([0]),
        1,
    )
    divergence = 0.75 * np.log(1.5) + 0.25 * np.log(0.5)
    assert found.item() == pytest.approx(0.3 + 0.7 * 4 * divergence + 1 - np.sqrt(0.5), abs=1e-6)


@pytest.mark.parametrize("loss", ["ce", "mixup", "bootstrap", "bsm"])
def test_a_student_learns_from_its_teacher_what_its_labels_deny(teacher, data, tiny_recipe, tmp_path, loss):
    recipe = tiny_recipe.changed(loss=loss, label_noise=0.8, epochs=6, train_fraction=0.5, rebalance=False)
    student = train(data, tmp_path / "student", recipe, teacher=teacher).record
    assert student.history[-1].stopping_score > 0.9
    assert student.teacher.weights_sha256 == teacher.record.weights_sha256
    assert len(list(teacher.folder.glob("outputs-*"))) == 1
    # What reached the student through its teacher is not unseen.
    assert set(student.seen[Split.TRAIN]) >= set(teacher.record.seen[Split.TRAIN])


def test_a_student_resumes_exactly_and_only_under_its_own_teacher(teacher, data, tiny_recipe, tmp_path):
    recipe, stages = tiny_recipe.changed(epochs=2, train_fraction=0.2, artefacts=True), []

    def dying(items, description):
        stages.append(description)
        if stages.count("Epoch 2/2") == 1 and description == "Epoch 2/2":
            raise KeyboardInterrupt
        return items

    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "cut", recipe, dying, teacher=teacher)
    with pytest.raises(UsageError, match=r"other settings \(teacher\)"):
        train(data, tmp_path / "cut", recipe)
    resumed, whole = (train(data, tmp_path / name, recipe, dying, teacher=teacher).record for name in ("cut", "whole"))
    assert (resumed.weights_sha256, stages.count("Running the teacher")) == (whole.weights_sha256, 1)


def test_a_teacher_of_other_classes_or_of_the_students_held_out_images_is_refused(teacher, data, tiny_recipe, tmp_path):
    for changes, cause in [
        ({"split_seed": 1}, "calibration and test images"),
        ({"excluded_classes": ["bkl"]}, "classes"),
    ]:
        with pytest.raises(UsageError, match=cause):
            train(data, tmp_path / "student", tiny_recipe.changed(**changes), teacher=teacher)
    assert not list(tmp_path.iterdir())


def test_several_sets_or_their_folder_train_as_one_and_export(cli, tmp_path):
    for first, name in enumerate(("north", "south")):
        clinic = write_set(tmp_path / "all" / name, {"mel": 10, "nv": 20}, 100 * first)
        (clinic / "labels.csv").write_text(
            "\n".join(["image,dx", *(f"{p.stem},{p.parent.name}" for p in clinic.glob("*/*"))])
        )
    tiny = ["--arch", "test_efficientnet", "--no-pretrained", "--size", 32, "--epochs", 1]
    for out, sets in {"one": [tmp_path / "all"], "two": sorted((tmp_path / "all").iterdir())}.items():
        assert cli("train", *sets, *tiny, "--out", tmp_path / out).status == 0
    one, two = (Run.open(tmp_path / name).record for name in ("one", "two"))
    assert (one.classes, one.split, one.weights_sha256) == (("mel", "nv"), two.split, two.weights_sha256)
    assert all({name.split("/")[0] for name in names} == {"north", "south"} for names in one.split.values())
    assert "calibration measured" in cli("export", tmp_path / "two", "--T", 2, "--out", tmp_path / "bundle").err


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 2), (7, 1)])
def test_the_fast_depthwise_gradients_are_pytorchs(kernel, stride):
    layer, maps = nn.Conv2d(8, 8, kernel, stride, kernel // 2, groups=8), torch.randn(2, 8, 11, 14, requires_grad=True)

    def gradients():
        return torch.autograd.grad(layer(maps).square().sum(), [maps, layer.weight, layer.bias])

    with fast_depthwise(layer):
        assert "Depthwise" in str(layer(maps).grad_fn.next_functions)
        found = gradients()
    torch.testing.assert_close(found, gradients(), rtol=1e-4, atol=1e-4)
