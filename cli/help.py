"""How `--help` shows a command."""

from typing import Any

from typer.core import TyperCommand

# An option is in the same group under every command. Those that are not listed come first, under "Options".
_GROUPS = {
    "Sampling": "--T --budget-ms --method --seed",
    "Where it runs": "--backend --threads --engine",
    "What the calibration promises": "--critical --max-error --sensitivity",
    "Out-of-distribution thresholds": "--parzen --parzen-measure",
    "Output": "--format --out --resume --explain --isic-year --report --thumbnails --errors --json --save-samples",
    "Who may ask, and how much": "--port --host --allow-host --queue --max-megabytes --max-megapixels",
}
_GROUP_OF = {option: group for group, options in _GROUPS.items() for option in options.split()}


class PlainHelp(TyperCommand):
    """With the options in groups, and without the Python types that Typer prints beside flags and arguments."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)
        for parameter in parameters:
            parameter.rich_help_panel = getattr(parameter, "rich_help_panel", None) or _GROUP_OF.get(parameter.opts[0])
            if getattr(parameter, "is_flag", False) or parameter.param_type_name == "argument":
                parameter.display_type_rich = lambda ctx: None
        return parameters
