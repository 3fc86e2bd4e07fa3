from hypothesis import given
from hypothesis import strategies as st

from outsize.inference.tokenizer.detokenizer import Detokenizer

ALPHABET = "ab \né🙂"


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def text_before_first_stop(text, stops):
    """Return what comes before a stop string in the shortest prefix that holds one."""
    for end in range(len(text) + 1):
        starts = [text.index(stop) for stop in stops if stop in text[:end]]
        if starts:
            return text[: min(starts)]
    return text


@given(
    st.text(ALPHABET, max_size=30), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=2)
)
def test_pieces_add_up_to_the_text_before_the_first_stop(text, stops):
    detokenizer = Detokenizer(decode, stops)
    shown = ""
    for byte in text.encode():
        if not detokenizer.stopped:
            shown += detokenizer.add(byte)
    shown += detokenizer.finish()
    assert shown == text_before_first_stop(text, stops)


def test_a_continuation_keeps_its_first_space():
    def like_sentencepiece(tokens):
        return "".join(tokens).removeprefix(" ")

    assert Detokenizer(like_sentencepiece, [], context_ids=["Hello"]).add(" world") == " world"
    assert Detokenizer(like_sentencepiece, []).add(" world") == "world"
