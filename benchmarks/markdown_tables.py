"""The benchmarks print their results as the docs show them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def write_results(path: Path, sections: Iterable[Callable[[], Iterable[str]]]) -> None:
    """Write a page of the paragraphs and tables that each section gives."""
    path.write_text("\n\n".join(block.strip() for section in sections for block in section()) + "\n")
