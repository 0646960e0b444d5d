"""The bundle's manifest."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import Field, StringConstraints, computed_field, model_validator

from edge_uq.class_titles import usual_title
from edge_uq.errors import BundleError, UsageError
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.sampling.masks import MaskSpec
from edge_uq.sampling.methods import Method
from edge_uq.schema import FrozenModel, StrEnum, read_versioned
from edge_uq.views import ViewRanges

BUNDLE_VERSION: Final = 4
MANIFEST_FILE = "manifest.json"
SOBOL_FILE = "sobol.safetensors"
SEEN_FILE = "seen.json"

# A plain name, so that no entry can lead out of the folder.
FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


class Network(FrozenModel):
    """One trained network, as three graphs that share a weights file."""

    backbone: FileName
    """Views to all that precedes the first mask."""
    head: FileName
    """That, and the masks, to probabilities."""
    sampler: FileName
    """Both, behind the making of the views: the graph for a GPU."""
    weights: FileName
    masks: tuple[MaskSpec, ...]
    head_size: int = Field(default=1, ge=1)
    """The values in the head's largest tensor, for one sample."""
    int8_weight_bits: int | None = 8
    """How many bits any INT8 weights take; formats 2 and 3 took eight. On some CPUs, sums of those overflow."""
    provenance: dict[str, str | int | float]

    @property
    def mask_size(self) -> int:
        return sum(spec.size for spec in self.masks)

    @property
    def row_size(self) -> int:
        """About how many values one more sample holds in memory."""
        return max(self.head_size, self.mask_size)


class Agreement(FrozenModel):
    """How one method's answers at a lower precision compared with FP32's, in numbers of held-out images."""

    images: int
    class_changed: int
    ood_changed: int
    newly_wrongly_accepted: int
    """Of a critical class."""
    error_bounds: tuple[float, float] | None = None
    """The upper bound on the share of critical lesions that are wrongly accepted: by FP32, and by this precision under
    FP32's thresholds. Format 3 gave each its own thresholds."""

    def __str__(self) -> str:
        critical = f"{self.newly_wrongly_accepted} of a critical class became wrongly accepted"
        if self.error_bounds:
            critical = "the bound on wrongly accepted critical lesions went from {:.1%} to {:.1%}".format(
                *self.error_bounds
            )
        return (
            f"the class changed for {self.class_changed} of {self.images} images "
            f"({self.class_changed / self.images:.1%}), the OOD flag for {self.ood_changed} "
            f"({self.ood_changed / self.images:.1%}), and {critical}"
        )


class CalibrationFiles(FrozenModel):
    thresholds: FileName
    distances: FileName


class VariantName(StrEnum):
    GPU = "gpu"
    """FP32, beside INT8 graphs for the CPU, which a GPU could only imitate."""
    TENSORRT = "tensorrt"
    """INT8 in the form that TensorRT takes."""


class Variant(FrozenModel):
    """The networks in one form and precision, with all that was measured on them."""

    suffix: Annotated[str, StringConstraints(pattern=r"^[a-z-]*$")] = ""
    """It sets the names of its files apart from the other variants'."""
    precision: Precision = Precision.FP32
    agreement: dict[Method, Agreement] = Field(default_factory=dict)
    networks: tuple[Network, ...] = Field(min_length=1)
    calibrations: dict[str, CalibrationFiles] = Field(default_factory=dict)
    """By the back end that measured them."""

    @property
    def golden_file(self) -> str:
        return f"golden{self.suffix}.safetensors"

    @property
    def graph_files(self) -> set[str]:
        graphs = {name for net in self.networks for name in (net.backbone, net.head, net.sampler, net.weights)}
        return graphs | {self.golden_file}

    @property
    def gpu_files(self) -> set[str]:
        return {name for network in self.networks for name in (network.sampler, network.weights)}

    @property
    def calibration_files(self) -> set[str]:
        return {name for files in self.calibrations.values() for _, name in files}


class Identity(FrozenModel):
    """What tells one bundle from another."""

    name: str
    version: str | None
    sha256: str

    def __str__(self) -> str:
        version = f" version {self.version}" if self.version else ""
        return f"{self.name}{version} (SHA-256 {self.sha256})"


class Manifest(Variant):
    """Its own variant is the one that a CPU runs, and that any back end runs which has none in `variants`."""

    format_version: Literal[1, 2, 3, 4]
    name: str
    made_by: str
    version: str | None = None
    """Of the maker's choosing."""
    created: datetime | None = None
    parent: Identity | None = None
    """The bundle that was calibrated again to make this one."""
    methods: tuple[Method, ...] = Field(min_length=1)
    """Those that the bundle serves; the first is its default."""
    classes: tuple[str, ...] = Field(min_length=2)
    class_titles: dict[str, str] = Field(default_factory=dict)
    """Each class's name in words."""
    input: InputSpec
    views: ViewRanges
    stratified: bool = False
    """Whether every eight samples in a row spread their views and masks evenly. Formats 1 to 3 keep their own."""
    artefacts: bool = False
    """Whether it was trained with casts, round fields, rulers and ink. Its OOD distances then forgive them."""
    variants: dict[VariantName, Variant] = Field(default_factory=dict)
    files: dict[FileName, str] = Field(default_factory=dict)
    """The SHA-256 of every other file."""
    sha256: str = ""
    """Of all other fields, as compact JSON with sorted keys."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def size(self) -> int | tuple[int, int]:
        """The input's side, or its height and width. It is stored for hosts that read the manifest themselves."""
        return self.input.height if self.input.aspect == 1 else (self.input.height, self.input.width)

    @property
    def identity(self) -> Identity:
        return Identity(name=self.name, version=self.version, sha256=self.sha256)

    def title(self, name: str) -> str:
        """Return a class's name in words. Formats 1 to 3 store none."""
        return self.class_titles.get(name) or usual_title(name)

    def check_method(self, method: Method | str | None) -> Method:
        """Return the method, or the bundle's default for None. Raises UsageError for one that it does not serve."""
        if method is not None and method not in self.methods:
            raise UsageError(f"{self.name} does not serve method {method}; it serves {', '.join(self.methods)}")
        return Method(method or self.methods[0])

    @model_validator(mode="before")
    @classmethod
    def _input_from_size(cls, fields: Any) -> Any:
        """Formats 1 and 2 store only `size`, the side of a centre square."""
        if not isinstance(fields, dict) or "size" not in fields:
            return fields
        rest = {name: value for name, value in fields.items() if name != "size"}
        return {"input": {"height": fields["size"], "width": fields["size"]}} | rest

    @model_validator(mode="after")
    def _lists_what_it_names(self) -> "Manifest":
        named = {SOBOL_FILE, SEEN_FILE}
        for variant in (self, *self.variants.values()):
            named |= variant.graph_files | variant.calibration_files
        if self.files and (unlisted := named - set(self.files)):
            raise ValueError(f"no checksum for {', '.join(sorted(unlisted))}")
        return self


def check_version(version: str | None) -> None:
    if version is not None and not (version.strip() and version.isprintable()):
        raise UsageError(f"a bundle's version is a line of text, as in 2.1.0, not {version!r}")


def read_manifest(folder: Path, contents: bytes | None = None) -> Manifest:
    """`contents` are those of its file, if that has been read already."""
    path = folder / MANIFEST_FILE
    contents = path.read_bytes() if contents is None else contents
    manifest = read_versioned(Manifest, path, BUNDLE_VERSION, contents)
    if manifest.sha256 != _checksum(json.loads(contents)):
        raise BundleError(f"{path}: damaged or edited, its checksum does not match; copy the bundle again")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json") | {"format_version": BUNDLE_VERSION}
    text = json.dumps(fields | {"sha256": _checksum(fields)}, indent=1)
    (folder / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")


def _checksum(fields: dict[str, Any]) -> str:
    rest = {name: value for name, value in fields.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
