import pytest
from drawn import write_set


@pytest.fixture(scope="session")
def misfiled_set(tmp_path_factory):
    """Writes a set, and then files some of its naevi as melanomas."""

    def write(counts, first_seed, misfiled):
        folder = write_set(tmp_path_factory.mktemp("new"), counts, first_seed)
        for path in sorted((folder / "nv").iterdir())[:misfiled]:
            path.rename(folder / "mel" / path.name)
        return folder

    return write
