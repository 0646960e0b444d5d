"""The base of everything that is stored as JSON."""

import json
from enum import Enum
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from edge_uq.errors import BundleError, UsageError

AnyWord = TypeVar("AnyWord", bound="Word")


class Word(str, Enum):
    """A string enum that prints as its value on every supported Python."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def named(cls: type[AnyWord], name: str) -> AnyWord:
        if name not in list(cls):
            kind = cls.__name__.removesuffix("Name").lower()
            raise UsageError(f"no {kind} is called {name}; choose from {', '.join(cls)}")
        return cls(name)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


AnyRecord = TypeVar("AnyRecord", bound=Record)


def read_versioned(kind: type[AnyRecord], path: Path, newest: int) -> AnyRecord:
    """Read a run's or bundle's main file. The version is checked first: a newer file may have any shape."""
    try:
        fields = json.loads(path.read_bytes())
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
        raise BundleError(f"{path}: damaged, {first_fault(error)}; copy the folder again") from error


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'contents'}: {fault['msg']}"
