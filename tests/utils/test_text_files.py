import codecs
import gzip
import io

import pytest

from outsize.errors import InputError
from outsize.utils.text_files import KEPT_NUL, detect_encoding, open_text, read_pieces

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


@pytest.mark.parametrize("keep_bad_bytes", [False, True])
@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0", bytes(100)])
def test_what_is_not_text_is_refused(data, keep_bad_bytes):
    with pytest.raises(InputError, match=r"p\.txt is not UTF-8"):
        list(read_pieces(io.BytesIO(data), "p.txt", keep_bad_bytes=keep_bad_bytes))


@pytest.mark.parametrize("ascii_lines", [0, 5000])
@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1252", "qué"),
        ("cp1252", "café,Où est le café?"),
        ("cp1252", "Não consigo aceder à conta de São João"),
        ("cp1252", "Mañana, ¿qué tal?"),
        ("cp1252", "Blåbærsyltetøy på brød"),
        ("cp1252", "I was charged £50 twice, “not” 6 €"),
        ("cp1250", "Zażółć gęślą jaźń, proszę o pomoc"),
        ("cp1251", "Привет, как дела? Почему небо голубое"),
        ("cp932", "空はなぜ青いのですか。教えてください"),
        ("gb18030", "为什么天空是蓝色的"),
    ],
)
def test_code_pages_are_read_and_named(tmp_path, encoding, line, ascii_lines):
    text = "a plain line of text\n" * ascii_lines + line + "\n"
    path = tmp_path / "p.txt"
    path.write_bytes(text.encode(encoding))
    notices = []
    with open_text(path) as file:
        assert "".join(read_pieces(file, "p.txt", notify=notices.append)) == text
    assert detect_encoding(path) == encoding
    [notice] = notices
    assert encoding[2:] in notice


def test_damage_in_utf_8_spoils_only_its_own_line():
    data = "é, è\n".encode() + b"bad \xff\nnul \0\nlast"
    text = "".join(read_pieces(io.BytesIO(data), "p.txt", keep_bad_bytes=True))
    assert text == f"é, è\nbad \udcff\nnul {KEPT_NUL}\nlast"


def test_gzip_is_unpacked_whatever_its_name(tmp_path):
    path = tmp_path / "p.txt"
    path.write_bytes(gzip.compress(TEXT.encode("utf-16")))
    with open_text(path) as file:
        assert "".join(read_pieces(file, "p.txt")) == TEXT
    path.write_bytes(path.read_bytes()[:-20])
    with open_text(path) as file, pytest.raises(InputError, match="damaged gzip"):
        list(read_pieces(file, "p.txt"))
