"""A file is replaced whole or not at all."""

import pytest

from outsize.checkpoint.atomic_io import write_json


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    path = tmp_path / "state.json"
    write_json(path, {"step": 1}, indent=None)
    with pytest.raises(TypeError):
        write_json(path, {"step": 2, "unserializable": object()})
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == '{"step": 1}\n'
