"""The program imports each command by its name."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("edge_uq.cli")
