import numpy as np
import pytest
import torch
import transformers
from drawn import blob
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision import models
from torchvision import transforms as steps

from edge_uq.errors import ExportError
from edge_uq.export.importers.description import ModelDescription
from edge_uq.export.importers.transforms import describe_transform
from edge_uq.imaging.loading import load_input_image

MEAN, STD = (0.76, 0.55, 0.57), (0.14, 0.15, 0.17)
GRAINY = (blob("nv", 1, 420) // 2 + np.random.default_rng(0).integers(30, 90, (420, 420, 3))).astype(np.uint8)
FRAMES = [Image.fromarray(GRAINY[:h, :w]) for h, w in [(300, 400), (411, 207), (333, 333), (50, 71), (301, 419)]]


def composed(*first):
    return steps.Compose([*first, steps.ToTensor(), steps.Normalize(MEAN, STD)])


def timms(size=(64, 64), **options):
    return create_transform((3, *size), mean=MEAN, std=STD, **{"interpolation": "bicubic", "crop_pct": 0.9} | options)


TRANSFORMS = {
    "resize and crop": lambda: composed(steps.Resize(73), steps.CenterCrop(64)),
    "squash": lambda: composed(steps.Resize((48, 80), steps.InterpolationMode.LANCZOS)),
    "nearest": lambda: composed(steps.Resize((64, 64), steps.InterpolationMode.NEAREST)),
    "tensor first": lambda: steps.Compose([steps.ToTensor(), steps.Resize((64, 64))]),
    "from a tensor": lambda: composed(steps.ToPILImage(), steps.Resize((64, 64))),
    "BGR in levels": lambda: steps.Compose([steps.Resize((64, 64)), steps.PILToTensor(), lambda x: x.flip(0) - 110.0]),
    "torchvision's weights": models.ResNet50_Weights.IMAGENET1K_V2.transforms,
    "timm": timms,
    "timm, oblong": lambda: timms((48, 80)),
    "timm, squash": lambda: timms(crop_mode="squash"),
    "timm, border": lambda: timms(crop_mode="border", crop_pct=1),
    "ConvNeXt": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 64}),
    "ViT": lambda: transformers.ViTImageProcessor(size={"height": 64, "width": 64}),
    "MobileViT": lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64),
}


def largest_gap(spec, transform):
    """The mean difference from the library's own tensor in levels, on the worst frame."""
    mean, std = spec.normalisation.in_levels()
    gaps = []
    for frame in FRAMES:
        wanted = transform(frame)
        wanted = wanted if isinstance(wanted, torch.Tensor) else wanted["pixel_values"][0]
        found = load_input_image(frame, spec).pixels.transpose(2, 0, 1)[spec.normalisation.order]
        gaps.append(np.abs(found - (np.asarray(wanted) * std + mean)).mean())
    return max(gaps)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_derived_spec_gives_the_librarys_own_tensor(name):
    transform = TRANSFORMS[name]()
    own = (lambda frame: transform(np.asarray(frame))) if name == "from a tensor" else transform
    assert largest_gap(describe_transform(transform).input_spec(), own) < (0.35 if name == "tensor first" else 0.002)


@pytest.mark.parametrize("size", [(64, 64), (48, 80)])
def test_a_described_crop_is_timms(size):
    described = ModelDescription(size=size, crop=0.9, interpolation="bicubic", mean=MEAN, std=STD)
    assert largest_gap(described.input_spec(), timms(size)) < 0.002


def test_another_size_keeps_the_published_share():
    published = describe_transform(timms(crop_pct=0.8))
    assert (
        largest_gap(ModelDescription(size=96).over_published(published).input_spec(), timms((96, 96), crop_pct=0.8))
        < 0.002
    )


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (composed(steps.RandomResizedCrop(64)), "random"),
        (composed(steps.Resize(64)), "follows the frame's shape"),
        (composed(steps.CenterCrop(64)), "disagree"),
        (composed(steps.Resize((64, 64)), steps.Grayscale(3)), "disagree"),
        (composed(steps.Resize((64, 64)), ImageOps.autocontrast), "disagree"),
        (composed(steps.Resize((64, 64)), ImageOps.mirror), "mirrors"),
        (steps.Compose([steps.ToTensor(), steps.Resize((64, 64), antialias=False)]), "disagree"),
        (lambda picture: picture.no_such_step(), "must turn a PIL image into a tensor"),
    ],
)
def test_a_transform_that_no_bundle_can_follow_is_refused(transform, cause):
    with pytest.raises(ExportError, match=cause):
        describe_transform(transform)
