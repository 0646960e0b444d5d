import logging
import re

import pytest

from edge_uq.cli.main import COMMANDS
from edge_uq.cli.output import console


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_no_python_types(cli, name):
    text = cli(name, "--help").out
    assert f"Example: edge-uq {name}" in text
    assert not re.findall(r"<(?:bool|int|float|str|path|list)\b.*?>", text, re.IGNORECASE)


def test_a_log_gets_one_line_for_a_stage(caplog):
    with caplog.at_level(logging.INFO, "edge_uq"):
        assert list(console.track(range(1000), "Calibrating")) == list(range(1000))
    assert caplog.messages == ["Calibrating (1000 steps)"]
