"""`edge-uq train`"""

from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import locations
from edge_uq.cli import options
from edge_uq.cli.options import option
from edge_uq.cli.output import console


def train(
    data: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATA",
            help="A folder per class, a label file beside its images, or a folder of such sets. Several make one set.",
            show_default=False,
        ),
    ],
    out: Annotated[Path | None, option("RUN", "Default: models/ and the data's name.")] = None,
    recipe: Annotated[
        str | None,
        option("NAME", "whole-frame (default), cropped, teacher, finetune, combalia or ge."),
    ] = None,
    init: Annotated[
        Path | None, option("RUN", "Go on from this run's weights and recipe, and keep its splits.")
    ] = None,
    teacher: Annotated[Path | None, option("RUN", "Distil this run into the new network.")] = None,
    arch: Annotated[str | None, option("TIMM_NAME", "Any timm classifier.")] = None,
    size: Annotated[int | None, option("PX", "The side of the network's input.")] = None,
    epochs: Annotated[int | None, option("N", "The most epochs to run.")] = None,
    learning_rate: Annotated[float | None, option("RATE", "The rate at the peak of the schedule.")] = None,
    exclude_class: Annotated[list[str] | None, option("CLASS", "Leave this class out.")] = None,
    loss: Annotated[str | None, option("NAME", "ce (cross-entropy), mixup, bootstrap, or bsm (both of those).")] = None,
    noise_model: Annotated[
        str | None, option("NAME", "How bootstrapping finds wrong labels: linear-probe, or the paper's beta-mixture.")
    ] = None,
    dropout: Annotated[float | None, option("RATE", "The dropout before the last layer.")] = None,
    keep_initial: Annotated[float | None, option("SHARE", "With --init: average in this share of its weights.")] = None,
    pretrained: Annotated[bool | None, option(None, "Start from timm's weights, from huggingface.co.")] = None,
    bfloat16: Annotated[bool, option(None, "Use mixed precision, where the hardware has it.", "--bfloat16")] = False,
    seed: Annotated[int, option("N", "Chooses the weights, batches and views, but not the split.")] = 0,
    split_seed: Annotated[int, option("N", "Chooses the split, and the labels of --label-noise.")] = 0,
    label_noise: Annotated[float, option("SHARE", "Flip this share of the training labels.")] = 0,
    train_fraction: Annotated[float, option("SHARE", "Use this share of the training images.")] = 1,
    threads: options.Threads = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    lesion_column: options.LesionColumn = None,
) -> None:
    """Train a classifier. Options left out come from the recipe. The same command resumes a run.

    Example: edge-uq train dermoscopy/ --teacher models/teacher
    """
    from edge_uq.names import class_key
    from edge_uq.training import pipeline, recipes
    from edge_uq.training.initial_run import continued_recipe
    from edge_uq.training.runs import Run

    initial = Run.open(init) if init else None
    named = recipes.recipe_named(recipe) if recipe else None
    base = continued_recipe(initial, named) if initial else named or recipes.WHOLE_FRAME
    chosen = base.changed(
        arch=arch,
        size=size,
        epochs=epochs,
        learning_rate=learning_rate,
        excluded_classes=sorted({class_key(name) for name in exclude_class or ()}),
        loss=loss and loss.lower(),
        noise_model=noise_model and noise_model.lower(),
        dropout=dropout,
        keep_initial=keep_initial,
        pretrained=pretrained,
        bfloat16=bfloat16,
        seed=seed,
        split_seed=split_seed,
        label_noise=label_noise,
        train_fraction=train_fraction,
    )
    out = out or locations.MODELS / "-".join(one.stem if one.is_file() else one.resolve().name for one in data)
    columns = options.columns(image_column, label_column, lesion_column)
    run = pipeline.train(data, out, chosen, console.track, columns, Run.open(teacher) if teacher else None, initial)
    console.log.info("kept epoch %d; next: edge-uq export %s --method both", run.record.kept_epoch, out)
    print(console.printable(str(out)))
