import os
import shutil

import pytest

from tests.programs import CHECKOUT, find_program, run

_OURS = ("GRIDSIGHT_", "MAKE", "MFLAGS", "PYTEST_", "PYTHON", "VIRTUAL_ENV")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the checkout's files as they are now, without those that git ignores."""
    git, folder = find_program("git"), tmp_path_factory.mktemp("clone")
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    for name in run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    commit = ["-c", "user.name=test", "-c", "user.email=", "commit", "--message", "Copy"]
    for words in (["init"], ["add", "."], commit):
        run(git, *words, cwd=folder, env={"HOME": str(folder)})
    return folder


@pytest.fixture
def env(tmp_path):
    """A newcomer's variables: none of the make that runs these tests, and no GPU, whose extras take minutes."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    folders = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "XDG_STATE_HOME": str(tmp_path / "state")}
    return {**kept, **folders, "CUDA_VISIBLE_DEVICES": "-1"}


@pytest.fixture
def photo(data):
    """A car with a plate."""
    return data / "images/openalpr_us/wts-lg-000011.jpg"
