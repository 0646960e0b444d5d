"""The `edge-uq` program."""

import importlib
import io
import sys
from typing import Annotated, Any

import typer

from edge_uq.backends.cores import limit_cores
from edge_uq.cli.help import PlainHelp
from edge_uq.cli.output import console
from edge_uq.errors import EdgeUQError, MissingExtraError, UsageError

_EXTRAS = dict.fromkeys(("torch", "torchvision", "timm", "huggingface_hub", "onnx", "onnx_ir", "onnxscript"), "train")
_EXTRAS |= dict.fromkeys(
    ("scipy", "sklearn", "matplotlib", "jinja2", "pandas", "openpyxl", "charset_normalizer"), "calibrate"
)
_EXTRAS |= dict.fromkeys(("fastapi", "starlette", "uvicorn", "anyio"), "serve")

COMMANDS = ("train", "export", "calibrate", "sign", "infer", "serve", "monitor", "evaluate", "inspect", "benchmark")


class _Command(PlainHelp):
    """A command that takes `--threads` runs under that limit, and need not pass it on."""

    def invoke(self, ctx: Any) -> Any:
        with limit_cores(ctx.params.get("threads")):
            return super().invoke(ctx)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"edge-uq {metadata.version('edge-uq')}")
        raise typer.Exit


def _program(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Image classifiers on edge devices, with uncertainty that can be trusted. Not a medical device."""


def program(arguments: list[str]) -> typer.Typer:
    """With just the command that is asked for, if one is: building them all would slow each start."""
    app = typer.Typer(callback=_program, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name in [name for name in COMMANDS if arguments[:1] == [name]] or COMMANDS:
        app.command(cls=_Command)(getattr(importlib.import_module(f"edge_uq.cli.{name}"), name))
    return app


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 when something failed, or with 2 for a wrong call."""
    console.show_messages()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows would write a file or a pipe in its own code page, which lacks most letters.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    words = sys.argv[1:] if arguments is None else arguments
    try:
        # Typer expands wildcards on Windows, whose shells do not, but only when it reads the arguments itself.
        program(words)(arguments, prog_name="edge-uq")
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _EXTRAS:
            raise
        extra = "train" if words[0] in ("train", "export") else _EXTRAS[module]
        console.log.error("%s", MissingExtraError(module, extra))
        sys.exit(1)
    except EdgeUQError as error:
        console.log.error("%s", error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        console.log.error("%s%s", f"{error.filename}: " if error.filename else "", error.strerror or error)
        sys.exit(1)
    except MemoryError:
        console.log.error("out of memory; close other programs, or use fewer or smaller images")
        sys.exit(1)
