"""What a checkpoint file holds. No code in it runs."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from edge_uq.errors import ExportError, first_line

_SETTINGS = ("args", "hyper_parameters", "hparams", "config", "cfg", "opt", "opts", "meta", "metadata", "dataset_meta")
_WEIGHTS_ALONE = "save model.state_dict() alone"
_TEMPERATURE = re.compile(r"(\w+_)?temp(erature)?|T")


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    """Every tensor at any depth, under its keys joined with dots."""
    settings: list[Mapping[Any, Any]]
    """The file's top level, and then any training arguments or metadata."""


class _Inert:
    """Stands in for each class or function that the file names, and makes a dictionary of whatever it is given."""

    def __new__(cls, *arguments: object) -> "OrderedDict[Any, Any]":  # type: ignore[misc]
        return OrderedDict()


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return Checkpoint(safetensors.torch.load_file(path), [file.metadata() or {}])
        with torch.serialization.safe_globals(_stand_ins(path)):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ExportError(
            f"{path}: holds more than weights, or is no checkpoint, and loading it could run code; {_WEIGHTS_ALONE}"
        ) from error
    except Exception as error:  # Damaged archives raise nearly every built-in type.
        raise ExportError(
            f"{path}: not a checkpoint that can be read ({first_line(error)}); {_WEIGHTS_ALONE}"
        ) from error
    tensors, top = dict(_tensors(stored, "", set())), _fields(stored)
    if all(re.search(r"(^|\.)_(modules|parameters|buffers)\.", name) for name in tensors):
        raise ExportError(f"{path}: holds no state dict, and more than weights is never loaded; {_WEIGHTS_ALONE}")
    # A temperature that was fitted afterwards is as often a plain number as a tensor.
    for name, value in top.items():
        if isinstance(value, Real) and _TEMPERATURE.fullmatch(str(name)) and value != 1:
            tensors[name] = torch.tensor(float(value))
    return Checkpoint(tensors, list(_settings(top, depth=2)))


def _stand_ins(path: Path) -> list[Any]:
    """Return what PyTorch's weights-only loader may call for the names that it would refuse."""
    # The format from before PyTorch 1.6 cannot be searched for its names.
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    builders = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
    arrays = {f"numpy.{core}.multiarray.{name}": builders[name] for core in ("core", "_core") for name in builders}
    known: dict[str, Any] = arrays | {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdUSO"}
    return [*dtypes, *((known.get(name, _Inert), name) for name in {*named, *known, "argparse.Namespace"})]


def _fields(value: object) -> dict[Any, Any]:
    """Return a dictionary's items, with the attributes of the object that it may stand in for."""
    return {**getattr(value, "__dict__", {}), **value} if isinstance(value, dict) else {}


def _tensors(value: object, name: str, visited: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name.removesuffix("."), value
    elif isinstance(value, dict | list | tuple) and id(value) not in visited:
        visited.add(id(value))
        for key, inner in _fields(value).items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(inner, f"{name}{key}.", visited)


def _settings(fields: dict[Any, Any], depth: int) -> Iterator[Mapping[Any, Any]]:
    yield fields
    for key in _SETTINGS if depth else ():
        if inner := _fields(fields.get(key)):
            yield from _settings(inner, depth - 1)
