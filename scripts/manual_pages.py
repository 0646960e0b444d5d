"""An MkDocs hook. It adds the pages that lie outside docs/, and the reference of the commands, made from their help."""

import contextlib
import io
import os
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from edge_uq.cli.main import COMMANDS, program

ROOT = Path(__file__).parents[1]
# By their path in the repository, their name in the manual.
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "models/reference/MODEL_CARD.md": "model-card.md",
    "LICENSE": "LICENSE.txt",
    **{f"benchmarks/{path.name}": path.name for kind in ("md", "png") for path in ROOT.glob(f"benchmarks/*.{kind}")},
}
_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, name in OUTSIDE.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / path)))
    files.append(File.generated(config, "commands.md", content=commands_page()))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Links are written for the repository. Point each at the same page in the manual."""
    paths = {name: path for path, name in OUTSIDE.items()}
    folder = posixpath.dirname(paths.get(page.file.src_uri, f"docs/{page.file.src_uri}"))

    def in_manual(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, link[0]))
        return OUTSIDE.get(path, path.removeprefix("docs/"))

    return _LINK.sub(in_manual, markdown)


def commands_page() -> str:
    os.environ["COLUMNS"] = "100"
    sections = ["# Commands\n\nThis page is generated from `edge-uq COMMAND --help`."]
    for name in COMMANDS:
        with contextlib.redirect_stdout(text := io.StringIO()):
            program([name])([name, "--help"], prog_name="edge-uq", standalone_mode=False)
        sections.append(f"## {name}\n\n```text\n{text.getvalue().strip()}\n```")
    return "\n\n".join(sections)
