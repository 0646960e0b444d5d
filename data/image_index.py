"""A set's image files, less the masks and overlays among them, and which file a table's cell means."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from edge_uq.data.names import plain_value, split_named
from edge_uq.folders import IMAGE_SUFFIXES, image_names, warn_left_out
from edge_uq.imaging.unpacking import open_within
from edge_uq.names import class_key

ANNOTATION_WORDS = (
    r"(?:mask|overlay|seg|segmentation|segmented|superpixel|annotation|annotated|anno|contour|outline|heatmap|gt"
    r"|ground[ _-]?truth)s?"
)
# These also occur in photographs' names, so they count only beside the photograph or in a folder so named.
_WEAK_WORDS = "lesion|label|roi"
_ENDING = re.compile(rf"(.+?)[ _.-]*({ANNOTATION_WORDS}|{_WEAK_WORDS}|attribute_\w+)(?:[ _-]?\(?\d+\)?)?")
_BEGINNING = re.compile(rf"{ANNOTATION_WORDS}[ _.-]*(.+)")
_ANY_WORD = re.compile(f"mask|overlay|seg|superpixel|anno|contour|outline|heatmap|gt|truth|attribute|{_WEAK_WORDS}")
_FOLDER = re.compile(rf"(?:.*[ _-])?(?:{ANNOTATION_WORDS}|labels)(?:[ _-].*)?")
_PHOTOGRAPH = re.compile(r"^(?:image|img)[ _.-]*|[ _.-]*(?:image|img|orig|original|raw)$")
_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")
_MAX_MASK_COLOURS = 8


def _key(name: str) -> str:
    """Return an image's name as people write it: in any letter case, with either slash, and without its extension."""
    key = class_key(name).replace("\\", "/")
    stem, _, suffix = key.rpartition(".")
    return stem if stem and f".{suffix}" in IMAGE_SUFFIXES else key


class ImageIndex:
    """The photographs under a folder. An image goes by its position in `names`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        found = list(image_names(root))
        keys = list(map(_key, found))
        drawn = _annotations(root, found, keys)
        warn_left_out(root, "images are masks or overlays", [found[n] for n in sorted(drawn)])
        self.names = [name for n, name in enumerate(found) if n not in drawn]
        """The paths below the root, in order."""
        self._keys = [key for n, key in enumerate(keys) if n not in drawn]

    def matches(self, cell: str) -> Sequence[int]:
        """Return the images that a cell may mean: an id, a file's name, or a path from any folder above it."""
        key = _key(cell)
        if "/" not in key:
            return self._by_stem.get(key) or self._by_number.get(plain_value(key).lstrip("0") or key, ())
        path = "/" + "/".join(part for part in key.split("/") if part not in ("", ".", ".."))
        namesakes = [(f"/{self._keys[n]}", n) for n in self._by_stem.get(key.rpartition("/")[2], ())]
        if within := [n for below, n in namesakes if below.endswith(path)]:
            return within
        # The path starts above the set's folder, perhaps on another machine.
        return [n for below, n in sorted(namesakes, key=lambda one: -len(one[0])) if path.endswith(below)][:1]

    def in_folder(self, name: str) -> Sequence[int]:
        """Return the images that lie directly in a folder of this name."""
        return self._by_folder.get(name, ())

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        return _positions([key.rpartition("/")[2] for key in self._keys])

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        """A spreadsheet turns the id 007 into 7, and pandas into 7.0."""
        stems = (key.rpartition("/")[2] for key in self._keys)
        return _positions([stem.lstrip("0") or "0" if stem.isdecimal() else "" for stem in stems])

    @cached_property
    def _by_folder(self) -> dict[str, list[int]]:
        return _positions([key.rpartition("/")[0].rpartition("/")[2] for key in self._keys])


@cache
def folder_split(folder: str) -> str:
    """Return the split that a path of folders names, at any depth; empty where it names none."""
    return next(filter(None, map(split_named, folder.split("/"))), "")


def _positions(keys: Sequence[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = defaultdict(list)
    for position, key in enumerate(keys):
        if key:
            positions[key].append(position)
    return positions


def _annotations(root: Path, names: list[str], keys: list[str]) -> set[int]:
    """Return the positions of the files that are named after another image, and are drawn from it."""
    places, beside = [key.rpartition("/")[::2] for key in keys], set(keys)
    folders = {folder for folder, _ in places}
    parts = {part for folder in folders for part in folder.split("/")}
    # Beside `no_mask`, `mask` is a class.
    negated = any(re.match(r"(no|non|not|un|without)[ _-]?mask", part) for part in parts)
    apart = set() if negated else {one for one in folders if any(map(_FOLDER.fullmatch, one.split("/")))}
    worded = {n for n, (folder, stem) in enumerate(places) if folder in apart or _ANY_WORD.search(stem)}
    plain = {stem for folder, stem in places if folder not in apart} if worded else set()
    plain |= {_PHOTOGRAPH.sub("", stem) for stem in plain}

    def is_named_so(folder: str, stem: str) -> bool:
        if folder in apart and stem in plain:
            return True
        if (ending := _ENDING.fullmatch(stem)) and ending[1] in plain:
            weak = re.fullmatch(_WEAK_WORDS, ending[2])
            return not weak or f"{folder}/{ending[1]}".lstrip("/") in beside or ending[2] in folder or folder in apart
        return bool((beginning := _BEGINNING.fullmatch(stem)) and beginning[1] in plain)

    drawn = {n for n in worded if is_named_so(*places[n])}
    namesakes = Counter(keys)
    for n, (name, key) in enumerate(zip(names, keys, strict=True)):
        if n not in drawn and name.lower().endswith(_LOSSLESS):
            extends = any(key[: cut.start()] in beside for cut in re.finditer(r"[ _.-]", key))
            if (extends or namesakes[key] > 1) and _has_few_colours(root / name):
                drawn.add(n)
    return drawn


def _has_few_colours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return open_within(file, ("PNG", "BMP", "TIFF", "GIF")).getcolors(_MAX_MASK_COLOURS) is not None
    except Exception:  # Decoders raise nearly every built-in type. The file gets its error when it is loaded.
        return False
