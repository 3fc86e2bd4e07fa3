"""How each family of byte-level tokenizers cuts a text into words.

A GGUF holds only the family's name, in `tokenizer.ggml.pre`.
"""

from typing import NamedTuple


class PreTokenizerRule(NamedTuple):
    """What a byte-level tokenizer does that its vocabulary and merges do not say."""

    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    prefers_whole_words: bool = False
    """Whether a word that is a token is taken as that, whatever the merges would make of it."""
    adds_bos: bool = False
    """Whether a text starts with the BOS token, where the file does not say."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWERCASE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT = r"\p{N}"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_GPT_2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words_of_letters(number: str, letters: str = r"\p{L}") -> str:
    """Return a pattern in which a word is any run of letters, and a number matches `number`."""
    word = f"{_WORD_PREFIX}[{letters}]+"
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, word, number, punctuation, _WHITESPACE])


def _words_by_case(number: str, word_ending: str = "") -> str:
    """Return a pattern in which a word also ends where lowercase turns to uppercase."""
    lowercase_word = f"{_WORD_PREFIX}{_UPPERCASE}*{_LOWERCASE}+{word_ending}"
    uppercase_word = f"{_WORD_PREFIX}{_UPPERCASE}+{_LOWERCASE}*{word_ending}"
    punctuation = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return "|".join([lowercase_word, uppercase_word, number, punctuation, _WHITESPACE])


_DEFAULT = PreTokenizerRule((r"[\p{P}$+<=>^~|]+", _GPT_2_WORDS, r"\p{N}+", "[0-9]{3}"))
_GPT_2 = PreTokenizerRule((_GPT_2_WORDS,))
_STARCODER = PreTokenizerRule((_ONE_DIGIT, _GPT_2_WORDS))
_FALCON = PreTokenizerRule((r"[\p{P}$+<=>^~|`]+", _GPT_2_WORDS, "[0-9]{3}"))
_DEEPSEEK_CODER = PreTokenizerRule(
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _ONE_DIGIT)
)
_LLAMA_3 = PreTokenizerRule(
    (_words_of_letters(_UP_TO_THREE_DIGITS),), prefers_whole_words=True, adds_bos=True
)
_DBRX = PreTokenizerRule((_words_of_letters(_UP_TO_THREE_DIGITS),))
_QWEN2 = PreTokenizerRule((_words_of_letters(_ONE_DIGIT),))
_TEKKEN = PreTokenizerRule((_words_by_case(_ONE_DIGIT),), prefers_whole_words=True, adds_bos=True)
_GPT_4O = PreTokenizerRule((_words_by_case(_UP_TO_THREE_DIGITS, f"{_CONTRACTION}?"),))
_GLM = PreTokenizerRule((_words_of_letters(_UP_TO_THREE_DIGITS),), prefers_whole_words=True)
_QWEN3_5 = PreTokenizerRule((_words_of_letters(_ONE_DIGIT, letters=r"\p{L}\p{M}"),))
_TEKKEN_BY_THOUSANDS = _TEKKEN._replace(
    patterns=(_words_by_case(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),)
)
_DEEPSEEK_V3_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _WHITESPACE,
)
_DEEPSEEK_V3 = PreTokenizerRule(
    (_UP_TO_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", "|".join(_DEEPSEEK_V3_WORDS))
)
_KIMI_UPPERCASE = rf"[{_UPPERCASE}&&[^\p{{Han}}]]"
_KIMI_LOWERCASE = rf"[{_LOWERCASE}&&[^\p{{Han}}]]"
_KIMI_WORDS = (
    r"\p{Han}+",
    f"{_WORD_PREFIX}{_KIMI_UPPERCASE}*{_KIMI_LOWERCASE}+{_CONTRACTION}?",
    f"{_WORD_PREFIX}{_KIMI_UPPERCASE}+{_KIMI_LOWERCASE}*{_CONTRACTION}?",
    _UP_TO_THREE_DIGITS,
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    _WHITESPACE,
)
_KIMI = PreTokenizerRule(("|".join(_KIMI_WORDS),))
_AYA = PreTokenizerRule((r"\d{1,3}(?=(?:\d{3})*\b)", *_GPT_4O.patterns))

PRE_TOKENIZERS = {
    "default": _DEFAULT,
    "gpt-2": _GPT_2,
    "phi-2": _GPT_2,
    "mpt": _GPT_2,
    "olmo": _GPT_2,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "refact": _STARCODER,
    "command-r": _STARCODER,
    "falcon": _FALCON,
    "deepseek-coder": _DEEPSEEK_CODER,
    "llama-bpe": _LLAMA_3,
    "llama3": _LLAMA_3,
    "llama-v3": _LLAMA_3,
    "falcon3": _LLAMA_3,
    "dbrx": _DBRX,
    "smaug-bpe": _DBRX,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "stablelm2": _QWEN2,
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "gpt-4o": _GPT_4O,
    "llama4": _GPT_4O,
    "minimax-m2": _GPT_4O,
    "kanana2": _GPT_4O,
    "tekken-num3": _TEKKEN_BY_THOUSANDS,
    "qwen35": _QWEN3_5,
    "deepseek-v3": _DEEPSEEK_V3,
    "joyai-llm": _DEEPSEEK_V3,
    "kimi-k2": _KIMI,
    "glm4": _GLM,
    "glm5": _GLM,
    "chatglm-bpe": _DBRX,
    "lfm2": _LLAMA_3,
    "tiny_aya": _AYA,
    "gigachat": _GPT_2,
    "granite-docling": _GPT_2,
    "solar-open": _QWEN2,
}
"""Each rule, under its `tokenizer.ggml.pre`."""
