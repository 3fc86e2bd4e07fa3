from hypothesis import given
from hypothesis import strategies as st

from outsize.inference.tokenizer.detokenizer import Detokenizer

ALPHABET = "ab \né🙂"


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


@given(
    st.text(ALPHABET, max_size=30), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=2)
)
def test_pieces_add_up_to_the_text_before_the_first_stop(text, stops):
    stream, shown = Detokenizer(decode, stops), ""
    for byte in text.encode():
        shown += "" if stream.stopped else stream.add(byte)
    shown += stream.finish()
    seen = next(
        (text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)),
        text,
    )
    assert (
        shown
        == seen[: min((seen.index(stop) for stop in stops if stop in seen), default=len(seen))]
    )


def test_a_continuation_keeps_its_first_space():
    def like_sentencepiece(tokens):
        return "".join(tokens).removeprefix(" ")

    assert Detokenizer(like_sentencepiece, [], lead=["Hello"]).add(" world") == " world"
    assert Detokenizer(like_sentencepiece, []).add(" world") == "world"
