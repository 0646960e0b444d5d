"""What `edge-uq export` was given, and which exporter takes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge_uq.bundle import Bundle
from edge_uq.errors import UsageError
from edge_uq.manifest import MANIFEST_FILE, read_manifest
from edge_uq.methods import Method
from edge_uq.records import Word


class Kind(Word):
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
            return Run.open(first).record.name + "-ensemble" * (len(self.paths) > 1)
        return first.stem if first.is_file() else first.resolve().name

    @property
    def default_method(self) -> Method:
        if self.kind is Kind.BUNDLE:
            return read_manifest(Path(self.paths[0])).methods[0]
        return Method.TTA if self.kind is Kind.ONNX else Method.BOTH

    def check_options(self, common: dict[str, Any], own: dict[str, Any], standalone: bool) -> None:
        """An option that would be passed over is refused."""
        if self.kind is Kind.BUNDLE and not standalone:
            raise UsageError(f"{self.paths[0]}: already a bundle; name its run, or give --standalone for one ONNX file")
        if standalone and "engine" in common:
            raise UsageError(
                "a standalone file is plain ONNX, from which the host builds its engine; leave out --engine"
            )
        unused = {
            Kind.RUN: own.keys(),
            Kind.BUNDLE: own.keys() | common.keys(),
            Kind.HUB: own.keys() & {"arch"},
            Kind.ONNX: own.keys() & {"arch", "dropout"},
            Kind.CHECKPOINT: set(),
        }[self.kind]
        needed = {Kind.CHECKPOINT: {"arch", "classes"}, Kind.ONNX: {"classes"}}.get(self.kind, set()) - own.keys()
        for names, fault in ((unused, "takes no"), (needed, "needs")):
            if names:
                listed = " and ".join(
                    f"--{name.replace('_', '-').replace('stages', 'stage')}" for name in sorted(names)
                )
                raise UsageError(f"{self.paths[0]}: this {self.kind} {fault} {listed}")

    def export(self, out: Path, method: Method, own: dict[str, Any], **common: Any) -> Bundle:
        from edge_uq.export import checkpoints, export
        from edge_uq.export.pipeline import export_runs
        from edge_uq.training.runs import Run

        if self.kind is Kind.RUN:
            return export_runs([Run.open(Path(path)) for path in self.paths], out, method, **common)
        path, own = self.paths[0], dict(own)
        if self.kind is Kind.ONNX:
            return export(path, out, method=method, **own, **common)
        dropout = own.pop("dropout", None)
        if self.kind is Kind.HUB:
            loaded = checkpoints.from_hub(path, dropout)
        else:
            loaded = checkpoints.from_checkpoint(
                Path(path), own.pop("arch"), len(own["classes"]), own.get("size"), dropout
            )
        if "classes" not in loaded.settings | own:
            raise UsageError(f"{path}: does not name its classes; give --classes")
        return export(loaded.module, out, method=method, **loaded.settings | own, **common)


def _kind(text: str) -> Kind:
    path = Path(text)
    if text.startswith(("hf-hub:", "hf_hub:")) or (
        (path / "config.json").is_file() and not (path / "run.json").exists()
    ):
        return Kind.HUB
    if path.is_file():
        return Kind.ONNX if path.suffix.lower() == ".onnx" else Kind.CHECKPOINT
    if not path.exists():
        raise UsageError(f"{path}: not a run, and no such file; a Hugging Face model is named hf-hub:OWNER/MODEL")
    return Kind.BUNDLE if (path / MANIFEST_FILE).is_file() else Kind.RUN
