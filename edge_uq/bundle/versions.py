"""Turning what an earlier release stored into today's fields. What it never had stays absent: no check, no promise.

Each function gives an old file the values that keep its answers, so that no model needs a default for them.
"""

import json
from typing import Any

import numpy as np

from edge_uq.arrays import Tensors
from edge_uq.class_titles import usual_title


def upgraded_manifest(fields: Any) -> Any:
    if not _is_before(4, fields):
        return fields
    try:
        # INT8 weights took all eight bits, and views and masks were drawn independently.
        networks = [{"int8_weight_bits": 8} | network for network in fields["networks"]]
        added = {"stratified": False, "class_titles": {name: usual_title(name) for name in fields["classes"]}}
        if _is_before(3, fields):
            centre_square = {"fit": "crop", "interpolation": "lanczos", "surround": "ignore"}
            added["input"] = {"height": fields["size"], "width": fields["size"]} | centre_square
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a field is missing or malformed ({error})") from error
    return added | fields | {"networks": networks}


def upgraded_calibration(text: bytes, version: int) -> bytes:
    """`version` is the manifest's. Before 4, the label was the likeliest class before scaling."""
    return text if version >= 4 else json.dumps({"calibrated_labels": False} | json.loads(text)).encode()


def upgraded_run(fields: Any) -> Any:
    if not _is_before(4, fields):
        return fields
    data, recipe = fields.get("data"), fields.get("recipe")
    # Formats 1 and 2 hold one path or null, and a recipe that names no noise model had the beta mixture.
    return fields | {
        "data": [data] if isinstance(data, str) else data or [],
        "recipe": {"noise_model": "beta-mixture"} | recipe if isinstance(recipe, dict) else recipe,
    }


def upgraded_samples(tensors: Tensors) -> Tensors:
    """Return a run's stored samples as today's, before compression. They carry no version, but their names tell."""
    added: Tensors = {
        "bits": np.array([8]),
        "stratified": np.array([False]),
        "agreement": np.frombuffer(b"{}", np.uint8),
    }
    if "lesions" not in tensors:
        added |= {"lesions": np.arange(len(tensors["labels"])), "lesions_unknown": np.array([True])}
    for name, logarithms in tensors.items():
        if (method := name.removeprefix("log_samples/")) != name:
            added[f"packed/{method}/log_samples"] = logarithms
    return added | tensors


def _is_before(version: int, fields: Any) -> bool:
    """Whatever is no file of such a version is left as it is, for its model to accept or refuse."""
    return isinstance(fields, dict) and fields.get("format_version") in range(1, version)
