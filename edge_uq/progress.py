"""How long jobs report their progress without printing anything themselves."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class ProgressCallback(Protocol):
    """Yields `items`, showing how far it has come."""

    def __call__(self, items: Sequence[Item], description: str) -> Iterable[Item]: ...


def silent(items: Sequence[Item], description: str) -> Iterable[Item]:
    return items


def format_names(names: Iterable[object], limit: int = 5) -> str:
    """Return the first few names, for a message."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
