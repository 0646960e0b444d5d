"""docs/hazards.md names the tests that show each control. None of them may go unnoticed."""

import ast
import re
from pathlib import Path

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs" / "hazards.md").read_text(encoding="utf-8")
NAMED_TEST = re.compile(r"`([^`]+)::([^`]+)`")


def functions_in(path):
    if not path.is_file():
        return set()
    return {node.name for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)}


def test_every_hazard_names_a_test():
    _header, _rule, *rows = (line for line in PAGE.splitlines() if line.startswith("|"))
    assert rows
    assert [row for row in rows if not NAMED_TEST.search(row)] == []


def test_every_named_test_exists():
    gone = [f"{file}::{name}" for file, name in NAMED_TEST.findall(PAGE) if name not in functions_in(TESTS / file)]
    assert not gone, f"docs/hazards.md names {gone}; name the tests that show those controls now"
