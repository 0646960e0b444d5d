"""Going on from an earlier run: its weights, and the split in which it met each lesion."""

from collections.abc import Sequence

import torch

from edge_uq.data.grouping import GroupedImage
from edge_uq.data.splits import known_splits, make_split
from edge_uq.errors import UsageError
from edge_uq.names import Split, class_key
from edge_uq.training.networks import Classifier
from edge_uq.training.recipes import Recipe
from edge_uq.training.runs import Run

_EPOCHS = 8
_LEARNING_RATE_SHARE = 1 / 3
_STEM_STRIDE = 2


def continued_recipe(initial: Run, recipe: Recipe | None = None) -> Recipe:
    """Return a recipe, or the initial run's own, made short and gentle enough to keep what the network has learnt."""
    # The rate was lowered when that run itself went on from another.
    share = 1 if initial.record.initial and not recipe else _LEARNING_RATE_SHARE
    recipe = recipe or initial.record.recipe
    return recipe.changed(
        arch=initial.record.recipe.arch,
        pretrained=True,
        keep_initial=0,
        bfloat16=False,  # That suited another machine, and is many times slower where the hardware lacks it.
        epochs=_EPOCHS,
        learning_rate=share * recipe.learning_rate,
        frozen_stride=max(recipe.frozen_stride, _STEM_STRIDE),
        noise_model=Recipe.model_fields["noise_model"].default,
    )


def continued_split(images: Sequence[GroupedImage], initial: Run, recipe: Recipe) -> dict[Split, list[GroupedImage]]:
    """Leave every lesion that the initial run met in its split.

    New lesions only train if their class has such lesions in every split, so that the two runs are calibrated and
    tested on the same images. All other new lesions are divided as usual.
    """
    splits: dict[Split, list[GroupedImage]] = {split: [] for split in Split}
    new: list[GroupedImage] = []
    for image, split in zip(images, known_splits(images, initial.record.seen), strict=True):
        (splits[split] if split else new).append(image)
    complete = set.intersection(*({image.example.label for image in members} for members in splits.values()))
    divided = {
        image.group for image in new if image.example.label not in complete or image.example.given_split == "test"
    }
    splits[Split.TRAIN] += [image for image in new if image.group not in divided]
    undecided = [image for image in new if image.group in divided]
    if all(image.example.given_split == "test" for image in undecided):
        splits[Split.TEST] += undecided
    else:
        for split, members in make_split(undecided, recipe.split_shares, recipe.split_seed).items():
            splits[split] += members
    return {split: sorted(members, key=lambda image: image.example.name) for split, members in splits.items()}


def average_with_initial(network: Classifier, classes: Sequence[str], initial: Run, share: float) -> None:
    """Move the trained weights back towards the initial run's, which often generalises better than either."""
    trained = {name: value.clone() for name, value in network.state_dict().items()}
    load_initial_weights(network, classes, initial)
    for name, value in network.state_dict().items():
        value.copy_(torch.lerp(trained[name], value, share) if value.is_floating_point() else trained[name])


def load_initial_weights(network: Classifier, classes: Sequence[str], initial: Run) -> None:
    """Copy the initial run's weights. Its last layer's rows go to the classes of the same name; others start at 0."""
    source = initial.network()
    if source.body.pretrained_cfg["architecture"] != network.body.pretrained_cfg["architecture"]:  # type: ignore[index]
        raise UsageError(f"{initial.folder}: its network is {initial.record.recipe.arch}; leave --arch out")
    if initial.record.class_offsets and (bias := source.class_bias()) is not None:
        bias.data -= torch.tensor(initial.record.class_offsets)
    rows = {class_key(name): row for row, name in enumerate(initial.record.classes)}
    shared = {row: rows[class_key(name)] for row, name in enumerate(classes) if class_key(name) in rows}
    weights = source.state_dict()
    for name in network.last_layer_parameters():
        layer = torch.zeros(network.get_parameter(name).shape)
        layer[list(shared)] = weights[name][list(shared.values())]
        weights[name] = layer
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"{initial.folder}: its weights are tied to {initial.record.recipe.network_size} px; leave --size out"
        ) from error
