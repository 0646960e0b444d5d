"""A bundle: the folder that is copied to the device."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

import safetensors.numpy

from edge_uq.arrays import Tensors
from edge_uq.bundle.manifest import (
    MANIFEST_FILE,
    SEEN_FILE,
    CalibrationFiles,
    Manifest,
    Variant,
    VariantName,
    read_manifest,
    write_manifest,
)
from edge_uq.bundle.signatures import Trust, signature_path, trusted_keys, verify
from edge_uq.data.splits import Split, SplitFingerprints
from edge_uq.decision.ood_scores import Distances
from edge_uq.decision.thresholds import Calibration
from edge_uq.errors import BundleError, UsageError
from edge_uq.folders import visible_entries
from edge_uq.progress import format_names
from edge_uq.storage import check_writable, sha256

SIGNATURE_FILE = signature_path(Path(MANIFEST_FILE)).name


@dataclass(frozen=True)
class Bundle:
    """Take its files through `read` or `on_disk`. What lies in `folder` may have been swapped since it was opened."""

    folder: Path
    manifest: Manifest
    trusted: tuple[bytes, ...] = ()
    """The public keys, one of which signed it. Empty if no signature was asked for."""

    @classmethod
    def open(cls, folder: Path, trust: Trust = None) -> "Bundle":
        """Open a bundle, checking every file. If keys are trusted, here or in the environment, one must have signed."""
        keys = trusted_keys(trust)
        contents = manifest_contents(folder)
        if keys:
            verify(folder / MANIFEST_FILE, contents, keys)
        bundle = cls(folder, read_manifest(folder, contents), keys)
        bundle.check_files(allow_others=not keys)
        return bundle

    def check_files(self, allow_others: bool) -> None:
        for name in self.manifest.files:
            self.read(name)
        if not allow_others and (others := _other_files(self.folder, self.manifest)):
            raise BundleError(
                f"{self.folder}: has added files that no signature covers ({format_names(others)}); remove them"
            )

    def read(self, name: str) -> bytes:
        """Return a file's bytes, once those very bytes match its checksum. A bundle that is being built has none."""
        path, checksums = self.folder / name, self.manifest.files
        if not path.is_file():
            raise BundleError(f"{path}: missing; copy the bundle again")
        contents = path.read_bytes()
        if checksums and checksums.get(name) != hashlib.sha256(contents).hexdigest():
            raise BundleError(f"{path}: damaged or changed, its checksum does not match; copy the bundle again")
        return contents

    @contextmanager
    def on_disk(self, *names: str) -> Iterator[Path]:
        """Yield a folder with these files, for a library that takes only paths. Under trust it is a private copy."""
        if not self.trusted:
            yield self.folder
            return
        with tempfile.TemporaryDirectory(prefix="edge-uq-", ignore_cleanup_errors=True) as private:
            for name in names:
                Path(private, name).write_bytes(self.read(name))
            yield Path(private)

    @property
    def sha256(self) -> str:
        """The manifest's checksum. It covers every file's, and so the weights, the calibration and the policy."""
        return self.manifest.sha256

    def tensors(self, name: str) -> Tensors:
        return safetensors.numpy.load(self.read(name))

    def golden(self) -> Tensors:
        """Return the self-test's picture, outputs and limits."""
        return self.tensors(self.manifest.golden_file)

    def variant_name(self, backend: str) -> VariantName | None:
        """Return the variant that a back end runs, or None for the bundle's own."""
        if backend == "tensorrt" and VariantName.TENSORRT in self.manifest.variants:
            return VariantName.TENSORRT
        return VariantName.GPU if backend != "cpu" and VariantName.GPU in self.manifest.variants else None

    def variant(self, name: VariantName | None) -> "Bundle":
        """Return one variant as a bundle that holds no other."""
        if not self.manifest.variants:
            return self
        fields = dict(self.manifest.variants[name]) if name else {}
        return self.changed(**fields, variants={})

    def for_backend(self, backend: str) -> "Bundle":
        return self.variant(self.variant_name(backend))

    def with_variant(self, name: VariantName | None, other: "Bundle") -> "Bundle":
        """Return this bundle with `other`, whose files lie in the same folder, as one of its variants."""
        fields = {field: getattr(other.manifest, field) for field in Variant.model_fields}
        if name is None:
            return self.changed(**fields)
        return self.changed(variants=self.manifest.variants | {name: Variant(**fields)})

    def changed(self, **fields: object) -> "Bundle":
        """Return this bundle with other values in its manifest. Nothing is written."""
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    def seen(self) -> SplitFingerprints:
        return {Split(split): known for split, known in json.loads(self.read(SEEN_FILE)).items()}

    @functools.cached_property
    def calibrations(self) -> dict[str, tuple[Calibration, Distances]]:
        """By the back end that measured them."""
        return {
            backend: (
                Calibration.model_validate_json(self.read(files.thresholds)),
                Distances.from_tensors(self.tensors(files.distances)),
            )
            for backend, files in self.manifest.calibrations.items()
        }

    def calibration(self, backend: str, build: str | None = None) -> tuple[Calibration, Distances] | tuple[None, None]:
        """Return the calibration measured on this back end and build or else, marked as inherited, another.

        It is always one that was measured on the variant which that back end runs.
        """
        if name := self.variant_name(backend):
            return self.variant(name).calibration(backend, build)
        if not self.calibrations:
            return None, None
        calibration, distances = self.calibrations.get(backend) or next(iter(self.calibrations.values()))
        if backend not in self.calibrations or (build and build != calibration.build):
            calibration = calibration.model_copy(update={"inherited": True})
        return calibration, distances

    def with_calibration(self, backend: str, calibration: Calibration, distances: Distances) -> "Bundle":
        """Write a calibration into a bundle that is being built."""
        engine = f"{backend}-{self.manifest.precision}{self.manifest.suffix}"
        files = CalibrationFiles(thresholds=f"calibration-{engine}.json", distances=f"distances-{engine}.safetensors")
        (self.folder / files.thresholds).write_text(calibration.model_dump_json(by_alias=True), encoding="utf-8")
        write_tensors(self.folder / files.distances, distances.tensors())
        return self.changed(calibrations=self.manifest.calibrations | {backend: files})

    def copy_to(self, draft: Path, name: str) -> "Bundle":
        """Begin a bundle in an empty folder, with this one's graphs and no calibration, version or signature."""
        variants = self.manifest.variants
        outdated = self.manifest.calibration_files.union(*(one.calibration_files for one in variants.values()))
        for file in self.manifest.files.keys() - outdated:
            (draft / file).write_bytes(self.read(file))
        variants = {key: one.model_copy(update={"calibrations": {}}) for key, one in variants.items()}
        return Bundle(draft, self.manifest).changed(
            name=name, version=None, parent=self.manifest.identity, calibrations={}, variants=variants, files={}
        )

    def seal(self, seen: SplitFingerprints) -> "Bundle":
        """Finish a bundle that is being built: record what it has met, the time, and every file's checksum."""
        (self.folder / SIGNATURE_FILE).unlink(missing_ok=True)
        (self.folder / SEEN_FILE).write_text(json.dumps(seen), encoding="utf-8")
        files = {path.name: sha256(path) for path in visible_entries(self.folder) if path.name != MANIFEST_FILE}
        now = datetime.now(timezone.utc).replace(microsecond=0)
        write_manifest(self.folder, self.changed(files=files, created=now).manifest)
        return Bundle(self.folder, read_manifest(self.folder))


def manifest_contents(folder: Path) -> bytes:
    """Return the bytes that a bundle's signature covers, or say why the folder is no bundle."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder; `edge-uq export` makes a bundle")
    if not (folder / MANIFEST_FILE).is_file():
        mend = "it is a run: `edge-uq export` it" if (folder / "run.json").exists() else "copy the bundle again"
        raise BundleError(f"{folder}: not a bundle, {MANIFEST_FILE} is missing; {mend}")
    return (folder / MANIFEST_FILE).read_bytes()


def read_tensors(path: Path) -> Tensors:
    return safetensors.numpy.load(path.read_bytes())


def write_tensors(path: Path, tensors: Tensors) -> None:
    # safetensors stores an array's memory as it lies, whatever its strides.
    path.write_bytes(safetensors.numpy.save({name: array.copy(order="C") for name, array in tensors.items()}))


def check_replaceable(out: Path) -> None:
    """Refuse a target that cannot be written, or that holds anything but a bundle: it is replaced whole."""
    check_writable(out)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    try:
        manifest = read_manifest(out)
    except (BundleError, OSError) as error:
        raise UsageError(
            f"{out}: exists and is not a bundle that this release can read; choose another --out"
        ) from error
    if others := [name for name in _other_files(out, manifest) if name != ".DS_Store"]:
        raise UsageError(
            f"{out}: holds more than a bundle ({format_names(others)}); move that, or choose another --out"
        )


def _other_files(folder: Path, manifest: Manifest) -> list[str]:
    return sorted({entry.name for entry in folder.iterdir()} - {MANIFEST_FILE, SIGNATURE_FILE, *manifest.files})
