"""Where `infer --explain` puts each image's picture."""

import os
from collections.abc import Sequence
from pathlib import Path

from edge_uq.errors import UsageError
from edge_uq.storage import check_writable


def picture_paths(files: Sequence[str], folder: Path, asked: Sequence[Path]) -> dict[str, Path]:
    """Return a path in `folder` for each file. Subfolders and extensions are kept, so no two images share one.

    `asked` are the paths that the files were found under.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder}: not a folder; --explain takes a folder for its pictures")
    for path in asked:
        if path.is_dir() and folder.resolve().is_relative_to(path.resolve()):
            raise UsageError(f"{folder}: its pictures would be taken for images of {path}; choose a folder outside it")
    check_writable(folder / "explanation.png")
    whole = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100 (a link keeps its own name)
    shared = os.path.commonpath([path.parent for path in whole])
    return {file: folder / f"{path.relative_to(shared)}.explained.png" for file, path in zip(files, whole, strict=True)}
