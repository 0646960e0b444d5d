"""What a frozen host needs that no import statement shows: the shipped bundle, other data files, and the version."""

from importlib.util import find_spec

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

# The shipped run is for `export`, and is over twice as large as the bundle.
datas = collect_data_files("edge_uq", excludes=["reference/run"]) + copy_metadata("edge-uq")
hiddenimports = ["edge_uq.reference"]
if find_spec("tensorrt"):
    # Compiled modules, whose imports of each other PyInstaller cannot read.
    hiddenimports += collect_submodules("cuda.bindings")
