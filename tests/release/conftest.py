import shutil

import pytest

from . import harness


@pytest.fixture(scope="session")
def release_cache_folder(tmp_path_factory):
    """Return one cache for all these tests, so that outsize measures the machine only once."""
    return tmp_path_factory.mktemp("release-cache")


@pytest.fixture
def inputs(release_cache_folder, tmp_path, monkeypatch):
    """Change to a new folder that holds the model and the other inputs."""
    harness.copy_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, value in harness.environment(release_cache_folder).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def workspace(inputs, release, tmp_path):
    """Add the files that `release` stored to the inputs."""
    shutil.copytree(release / "stored", tmp_path, dirs_exist_ok=True)
