import codecs
import io

import pytest

from outsize.errors import InputError
from outsize.utils.text_files import read_pieces

TEXT = "Why is the sky blue?\n¿Por qué? 空 🙂\n" * 400


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_files_as_editors_save_them(mark, encoding, newline):
    assert (
        "".join(
            read_pieces(io.BytesIO(mark + TEXT.replace("\n", newline).encode(encoding)), "p.txt")
        )
        == TEXT
    )


@pytest.mark.parametrize("data", ["qué".encode("cp1252"), b"\x89PNG\r\n\x1a\n\0\0\0", bytes(100)])
def test_what_is_not_unicode_text_is_refused(data):
    with pytest.raises(InputError, match=r"p\.txt is not UTF-8"):
        list(read_pieces(io.BytesIO(data), "p.txt"))
