"""Turn the recorded files into pytest's parameters."""

import pytest

from .harness import read_json, releases

each_release = pytest.mark.parametrize("release", releases(), ids=lambda release: release.name)


def each_case(file_name, section):
    """Run a test with `release`, `name` and `case` for each entry in a section of each release's
    file.
    """
    parameters = []
    for release in releases():
        for name, case in read_json(release / file_name)[section].items():
            parameters.append(pytest.param(release, name, case, id=f"{release.name}-{name}"))
    assert parameters, f"No release has recorded {section} in {file_name}."
    return pytest.mark.parametrize(("release", "name", "case"), parameters)
