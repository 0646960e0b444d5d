"""How `--help` shows a command."""

from typing import Any

from typer.core import TyperCommand

# Options that are not listed come first, under "Options".
_GROUPS = {
    "Sampling": "--T --budget-ms --method --seed",
    "Where it runs": "--backend --threads --engine",
    "What the calibration promises": "--critical --max-error --sensitivity --prevalence",
    "Out-of-distribution thresholds": "--parzen --parzen-measure",
    "Output": "--format --out --resume --explain --isic-year --report --thumbnails --errors --json --save-samples",
    "Who may ask, and how much": "--port --host --allow-host --queue --max-megabytes --max-megapixels",
    "A label file with other column names": "--image-column --label-column --lesion-column",
}
# For options whose names mean something else under another command.
_GROUPS_BY_COMMAND = {
    "export": {
        "A model of your own": "--arch --classes --rename --weights --ignore-tensor --transform-input --dropout "
        "--upright --features --stage --training-data",
        "The preprocessing of a model of your own": "--size --fit --interpolation --mean --std --channels --crop",
    },
    "train": {
        "Changes to the recipe": "--arch --size --epochs --learning-rate --loss --noise-model --dropout "
        "--keep-initial --pretrained --bfloat16",
        "Experiments": "--seed --split-seed --label-noise --train-fraction",
    },
}


class PlainHelp(TyperCommand):
    """With the options in groups, and without the Python types that Typer prints beside flags and arguments."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)
        groups = _GROUPS | _GROUPS_BY_COMMAND.get(str(self.name), {})
        group_of = {option: group for group, options in groups.items() for option in options.split()}
        for parameter in parameters:
            parameter.rich_help_panel = group_of.get(parameter.opts[0])
            if getattr(parameter, "is_flag", False) or parameter.param_type_name == "argument":
                parameter.display_type_rich = lambda ctx: None
        return parameters
