"""`edge-uq train`"""

from pathlib import Path
from typing import Annotated

import typer

from edge_uq import homes
from edge_uq.cli import console, options


def train(
    data: options.Data,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="Default: models/ and the data's name.")] = None,
    recipe: Annotated[str, typer.Option(metavar="NAME", help="finetune, combalia or ge.")] = "finetune",
    arch: Annotated[str | None, typer.Option(metavar="TIMM_NAME", help="Any timm classifier.")] = None,
    size: Annotated[int | None, typer.Option(metavar="PX", help="The side of the network's input.")] = None,
    epochs: Annotated[int | None, typer.Option(metavar="N", help="The most epochs to run.")] = None,
    exclude_class: Annotated[list[str] | None, typer.Option(metavar="CLASS", help="Leave this class out.")] = None,
    loss: Annotated[str | None, typer.Option(metavar="NAME", help="ce, mixup, bootstrap or bsm.")] = None,
    dropout: Annotated[float | None, typer.Option(metavar="RATE", help="Before the last layer.")] = None,
    pretrained: Annotated[bool | None, typer.Option(help="Start from timm's weights, from huggingface.co.")] = None,
    bfloat16: Annotated[bool, typer.Option("--bfloat16", help="Mixed precision, where the hardware has it.")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="For weights, batches and views; not the split.")] = 0,
    split_seed: Annotated[int, typer.Option(metavar="N", help="For the split, and for --label-noise.")] = 0,
    label_noise: Annotated[float, typer.Option(metavar="SHARE", help="Flip this share of the training labels.")] = 0,
    train_fraction: Annotated[float, typer.Option(metavar="SHARE", help="Use this share of the training images.")] = 1,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    lesion_column: options.LesionColumn = None,
) -> None:
    """Train a classifier. Options left out come from the recipe. The same command resumes a run.

    Example: edge-uq train ham10000/ --recipe combalia
    """
    from edge_uq.training import pipeline, recipes

    chosen = recipes.recipe_named(recipe).changed(
        arch=arch,
        size=size,
        epochs=epochs,
        excluded_classes=sorted({name.lower() for name in exclude_class or ()}),
        loss=loss and loss.lower(),
        dropout=dropout,
        pretrained=pretrained,
        bfloat16=bfloat16,
        seed=seed,
        split_seed=split_seed,
        label_noise=label_noise,
        train_fraction=train_fraction,
    )
    out = out or homes.MODELS / (data.stem if data.is_file() else data.resolve().name)
    run = pipeline.train(data, out, chosen, console.track, options.columns(image_column, label_column, lesion_column))
    console.log.info("kept epoch %d; next: edge-uq export %s --method both", run.record.kept_epoch, out)
    print(console.printable(str(out)))
