import pytest
from hypothesis import given
from hypothesis import strategies as st

from outsize.errors import InputError
from outsize.utils.units import parse_size, size_flag


@pytest.mark.parametrize(
    ("text", "num_bytes"),
    [
        ("1GiB", 2**30),
        ("1.5 gib", 3 * 2**29),
        ("900MiB", 900 * 2**20),
        ("8G", 2**33),
        ("8GB", 8 * 10**9),
        ("80%", 800),
        ("2Gi", 2**31),
        (" 12b ", 12),
        (4096, 4096),
    ],
)
def test_sizes(text, num_bytes):
    assert parse_size(text, option="--ram", total_bytes=1000) == num_bytes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8", "no unit"),
        ("1,5GiB", "not a size"),
        ("-1G", "not a size"),
        ("", "not a size"),
        ("120%", "100%"),
        (-1, "negative"),
    ],
)
def test_bad_sizes(text, cause):
    with pytest.raises(InputError, match=f"--ram.*{cause}"):
        parse_size(text, option="--ram", total_bytes=1000)


@given(st.integers(1, 2**44))
def test_a_suggested_flag_is_never_too_small(num_bytes):
    assert 0 <= parse_size(size_flag(num_bytes), option="--ram", total_bytes=0) - num_bytes < 2**20
