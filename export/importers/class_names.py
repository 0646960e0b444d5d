"""The class names that a model's own files hold."""

import ast
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from edge_uq.errors import UsageError
from edge_uq.names import class_key
from edge_uq.progress import format_names

_KEYS = (
    *("id2label", "idx_to_class", "idx2class", "idx_to_label", "idx2label", "index_to_class", "id_to_label"),
    *("class_to_idx", "class2idx", "label2id", "label_to_idx", "label2idx", "class_indices", "class_map"),
    *("class_mapping", "label_map", "label_mapping", "label_names", "class_names", "classnames", "class_labels"),
    *("classes", "names", "categories", "labels"),
)
# What libraries write when they were told no names.
_NUMBERED = re.compile(r"(label|class)?[ _]?\d+", re.IGNORECASE)


def stored_class_names(*records: Mapping[Any, Any]) -> tuple[str, ...] | None:
    """Return the first list of names in these records, in the order of the outputs; None if they hold none.

    A name that occurs twice, as `crane` does in ImageNet, gets its output's number each time.
    """
    for record in records:
        fields = {str(key).lower(): value for key, value in record.items()}
        for key in _KEYS:
            names = _in_order(fields.get(key))
            counts = Counter(map(class_key, names))
            # A column of every image's label is no list of classes.
            if len(names) > 1 and 2 * len(counts) > len(names) and not all(map(_NUMBERED.fullmatch, names)):
                return tuple(f"{name} ({n})" if counts[class_key(name)] > 1 else name for n, name in enumerate(names))
    return None


def _in_order(value: Any) -> list[str]:
    if isinstance(value, str):  # ONNX and safetensors hold only text: JSON, a Python literal or a plain list.
        text, value = value, [name for name in re.split(r"\n" if "\n" in value.strip() else "[,;]", value) if name]
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(text.strip())
    if isinstance(value, Mapping):
        by_name = all(isinstance(number, Integral) for number in value.values())
        numbered = {str(one if by_name else key): key if by_name else one for key, one in value.items()}
        first = 0 if "0" in numbered else 1
        value = [numbered.get(str(number + first)) for number in range(len(value))]
    if isinstance(value, list | tuple | np.ndarray) and np.iterable(value) and all(isinstance(n, str) for n in value):
        return [str(name).strip() for name in value]
    return []


def settled_classes(
    given: Sequence[str] | None, stored: Sequence[str] | None, renames: Mapping[str, str]
) -> Sequence[str] | None:
    """Return the source's names, with `renames` applied. Given names that differ from them are refused."""
    new = {class_key(old): name for old, name in renames.items()}
    if unknown := sorted(set(new) - set(map(class_key, stored or ()))):
        offered = format_names(stored, 20) if stored else "none"
        raise UsageError(f"--rename {format_names(unknown)}: the model's own class names are {offered}")
    if not stored:
        return given
    names = [new.get(class_key(name), name) for name in stored]
    if given is not None and [class_key(str(name)) for name in given] != list(map(class_key, names)):
        raise UsageError(
            f"the model's own metadata names its outputs {format_names(names, 20)}, but --classes says "
            f"{format_names(given, 20)}; leave out --classes, and give a class another name with --rename OLD=NEW"
        )
    return names if given is None else given
