"""How each family of byte-level tokenizers cuts a text into words. A GGUF has only the family's name."""

from typing import NamedTuple


class PreTokenizerRule(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    prefers_whole_words: bool = False
    """A word that is a token is taken as that, whatever the merges would make of it."""
    adds_bos: bool = False


_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(number: str) -> str:
    return rf"{_ENDING}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "default": PreTokenizerRule((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo": PreTokenizerRule((_GPT_2,)),
    "smollm starcoder refact command-r": PreTokenizerRule((_DIGIT, _GPT_2)),
    "falcon": PreTokenizerRule((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizerRule(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizerRule(
        (_by_letters(_DIGITS),), prefers_whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizerRule((_by_letters(_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizerRule((_by_letters(_DIGIT),)),
    "tekken pixtral": PreTokenizerRule(
        (_by_case(_DIGIT),), prefers_whole_words=True, adds_bos=True
    ),
    "gpt-4o llama4": PreTokenizerRule((_by_case(_DIGITS, f"{_ENDING}?"),)),
}
WORD_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}
