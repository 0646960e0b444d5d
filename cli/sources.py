"""What `edge-uq export` was given, and which exporter takes it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edge_uq.bundle.locations import MODELS
from edge_uq.bundle.manifest import MANIFEST_FILE, read_manifest
from edge_uq.bundle.store import Bundle
from edge_uq.errors import UsageError
from edge_uq.progress import ProgressCallback
from edge_uq.runtime.registry import Engine
from edge_uq.sampling.methods import Method
from edge_uq.schema import StrEnum

if TYPE_CHECKING:
    from edge_uq.export.bundling.options import ExportOptions
    from edge_uq.export.importers.description import ModelDescription

_CALIBRATION_OPTIONS = ("critical", "max_error", "sensitivity", "prevalence", "no_check", "reject", "data")
_CHECKPOINT_OPTIONS = {"arch", "weights", "transform_input"}


class Kind(StrEnum):
    RUN = "run"
    BUNDLE = "bundle"
    HUB = "Hugging Face model"
    CHECKPOINT = "checkpoint"
    ONNX = "ONNX file"


@dataclass(frozen=True)
class Source:
    kind: Kind
    paths: list[str]

    @classmethod
    def of(cls, paths: list[str]) -> "Source":
        kinds = list(map(_kind, paths))
        if len(paths) > 1 and set(kinds) != {Kind.RUN}:
            raise UsageError("only runs make an ensemble; export other models one at a time")
        return cls(kinds[0], paths)

    @property
    def name(self) -> str:
        from edge_uq.training.runs import Run

        first = Path(self.paths[0])
        if self.kind is Kind.RUN:
            name = Run.open(first).record.name
            return f"{name}-ensemble" if len(self.paths) > 1 else name
        return first.stem if first.is_file() else first.resolve().name

    @property
    def default_method(self) -> Method:
        if self.kind is Kind.BUNDLE:
            return read_manifest(Path(self.paths[0])).methods[0]
        if self.kind is Kind.HUB:
            from edge_uq.export.importers.hub import records_no_dropout

            return Method.TTA if records_no_dropout(self.paths[0]) else Method.BOTH
        return Method.TTA if self.kind is Kind.ONNX else Method.BOTH

    def check_options(self, described: "ModelDescription", options: "ExportOptions", standalone: bool) -> None:
        """An option that would be passed over is refused."""
        if self.kind is Kind.BUNDLE and not standalone:
            raise UsageError(f"{self.paths[0]}: already a bundle; name its run, or give --standalone for one ONNX file")
        if standalone and options.engine is not Engine.ONNX:
            raise UsageError(
                "a standalone file is plain ONNX, from which the host builds its engine; leave out --engine"
            )
        given = described.given()
        changed = {name for name in _CALIBRATION_OPTIONS if getattr(options, name) != getattr(type(options), name)}
        unused = {
            Kind.RUN: given,
            Kind.BUNDLE: given | changed,
            Kind.HUB: given & _CHECKPOINT_OPTIONS,
            Kind.ONNX: given & {*_CHECKPOINT_OPTIONS, "dropout", "ignore_tensor"},
            Kind.CHECKPOINT: set(),
        }[self.kind]
        if unused:
            flags = (f"--{name.replace('_', '-').replace('stages', 'stage')}" for name in sorted(unused))
            raise UsageError(f"{self.paths[0]}: this {self.kind} takes no {' and '.join(flags)}")

    def export(self, described: "ModelDescription", options: "ExportOptions", track: ProgressCallback) -> Bundle:
        from edge_uq.export.api import export_model
        from edge_uq.export.importers.checkpoints import from_checkpoint
        from edge_uq.export.importers.description import Loaded
        from edge_uq.export.importers.hub import from_hub
        from edge_uq.export.runs import export_runs
        from edge_uq.training.runs import Run

        path = self.paths[0]
        if self.kind is Kind.RUN:
            return export_runs([Run.open(Path(path)) for path in self.paths], options, track)
        if self.kind is Kind.ONNX:
            loaded = Loaded(Path(path))
        else:
            loaded = from_hub(path, described) if self.kind is Kind.HUB else from_checkpoint(Path(path), described)
        return export_model(loaded, described, options, track)


def _kind(text: str) -> Kind:
    path = Path(text)
    is_hub_folder = (path / "config.json").is_file() and not (path / "run.json").exists()
    if text.startswith(("hf-hub:", "hf_hub:")) or is_hub_folder:
        return Kind.HUB
    if path.is_file():
        return Kind.ONNX if path.suffix.lower() == ".onnx" else Kind.CHECKPOINT
    if not path.exists():
        # A mistyped path is not looked up on the hub: its folder exists, or it ends as a model's file does.
        file = path.suffix.lower() in (".onnx", ".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
        if re.fullmatch(r"\w[\w-]*/\w[\w.-]*", text) and not (file or path.parent.exists() or path.parent == MODELS):
            return Kind.HUB
        raise UsageError(f"{path}: not a run, and no such file; a Hugging Face model is named hf-hub:OWNER/MODEL")
    return Kind.BUNDLE if (path / MANIFEST_FILE).is_file() else Kind.RUN
