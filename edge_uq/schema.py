"""The base of everything that is stored as JSON."""

import json
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edge_uq.errors import BundleError, UsageError

AnyEnum = TypeVar("AnyEnum", bound="StrEnum")


class StrEnum(str, Enum):
    """A string enum that prints as its value on every supported Python."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def named(cls: type[AnyEnum], name: str) -> AnyEnum:
        if name not in list(cls):
            kind = cls.__name__.removesuffix("Name").lower()
            raise UsageError(f"no {kind} is called {name}; choose from {', '.join(cls)}")
        return cls(name)


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, populate_by_name=True)


def stored_as(key: str) -> Any:
    """Mark a field whose key in released files is not its name. Write such a model with `by_alias=True`."""
    return Field(validation_alias=key, serialization_alias=key)


AnyModel = TypeVar("AnyModel", bound=FrozenModel)


def read_versioned(kind: type[AnyModel], path: Path, newest: int, contents: bytes | None = None) -> AnyModel:
    """Read a run's or bundle's main file, or its `contents`. The version comes first: a newer file has any shape."""
    try:
        fields = json.loads(path.read_bytes() if contents is None else contents)
    except ValueError as error:
        raise BundleError(f"{path}: damaged, not valid JSON ({error}); copy the folder again") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > newest:
        raise BundleError(
            f"{path}: format version {version} is newer than this release reads ({newest}); upgrade edge-uq"
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise BundleError(f"{path}: damaged, {first_error(error)}; copy the folder again") from error


def first_error(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'contents'}: {fault['msg']}"
