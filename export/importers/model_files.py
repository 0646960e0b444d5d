"""What every kind of model file has: configs beside it, a provenance, and the same grounds for refusal."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import NodeProto

from edge_uq.errors import ExportError

log = logging.getLogger(__name__)

# A config.json without one of these is some other program's.
_MODEL_CONFIG_KEYS = {"model_type", "id2label", "pretrained_cfg"}
_QUANTISED_OPERATOR = re.compile("[Qq]uant|Integer|^Q[A-Z]|NBits|Bnb4")


def configs_beside(path: Path) -> list[dict[str, Any]]:
    """Return the configs of a Hugging Face model, whose repository may keep its ONNX files under onnx/."""
    folder = path.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    configs = []
    for file in (folder / name for folder in folders for name in ("preprocessor_config.json", "config.json")):
        try:
            config = dict(json.loads(file.read_bytes()))
        except FileNotFoundError:
            continue
        except (ValueError, TypeError) as error:
            raise ExportError(f"{file}: may describe {path.name}, but is damaged ({error}); mend or move it") from error
        if file.name != "config.json" or config.keys() & _MODEL_CONFIG_KEYS:
            log.info("%s: read as the config of %s", file, path.name)
            configs.append(config)
    return configs


def file_provenance(arch: str, weights: Sequence[Path]) -> dict[str, str]:
    """Where the weights lie in several files, the hash is of their contents, one after another."""
    digest = hashlib.sha256()
    for path in weights:
        digest.update(path.read_bytes())
    return {"arch": arch, "weights_sha256": digest.hexdigest()} if weights else {"arch": arch}


def refuse_other_tasks(source: Path | str, *configs: Mapping[str, Any]) -> None:
    for config in configs:
        if (task := config.get("problem_type")) in ("multi_label_classification", "regression"):
            raise ExportError(f"{source}: was trained for {task}; edge-uq needs one class for each image")


def quantised(source: Path | str, sign: str) -> ExportError:
    """Return the refusal. Engines round such a network differently, so none could be held to the original."""
    return ExportError(
        f"{source}: is quantised already ({sign}); export the float model that it was made from, "
        "with --precision int8 if you want INT8"
    )


def refuse_quantised(source: Path | str, nodes: Iterable[NodeProto]) -> None:
    for node in nodes:
        if _QUANTISED_OPERATOR.search(node.op_type):
            raise quantised(source, f"it holds {node.op_type}")
