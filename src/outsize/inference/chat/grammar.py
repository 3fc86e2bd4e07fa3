"""Holds sampling to a grammar, with llguidance."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from outsize.errors import InputError, OutsizeError, first_line
from outsize.utils.units import MiB

COMPILE_BYTES = 32 * MiB  # the worst schema found within the limits below takes 23
_MAX_RULE_CHARACTERS = 64 * 1024
_MAX_SYMBOLS = 20_000
_LEXER_STATES, _MAX_LEXER_STATES, _STATES_PER_COUNTED_CHARACTER = 10_000, 50_000, 4


class Grammar:
    """One answer's place in its rules."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: torch.Tensor) -> None:
        """Sets what may not come next to -inf, in place. The end of the text may come only when it is complete."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = _first_problem(self._matcher.get_error())
            raise OutsizeError(f"The answer could not be held to its schema: {problem}")


class GrammarCompiler:
    """A model's vocabulary, as llguidance needs it. If it cannot be had, `refusal` says why."""

    def __init__(self, backend: Any, vocabulary_size: int, eos_ids: Collection[int]) -> None:
        self.refusal, self.special_ids = "", {}
        try:
            self._vocabulary = _vocabulary(backend, vocabulary_size, eos_ids)
        except BaseException as error:  # Rust's panics are not Exceptions
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            self.refusal = first_line(error)
            return
        added: dict[str, int] = backend.get_added_vocab()
        self.special_ids = {
            text: token for text, token in added.items() if self._vocabulary.is_special_token(token)
        }

    def compile(self, rules: str) -> Grammar:
        if len(rules) > _MAX_RULE_CHARACTERS:
            raise InputError(
                f"its grammar has {len(rules):,} characters, and the most is {_MAX_RULE_CHARACTERS:,}"
            )
        limits = LLParserLimits(
            max_lexer_states=_lexer_states(rules),
            max_grammar_size=_MAX_SYMBOLS,
            verbose_errors=False,
        )
        matcher = LLMatcher(
            self._vocabulary, LLMatcher.grammar_from_lark(rules), log_level=0, limits=limits
        )
        if not matcher.is_error():
            matcher.compute_bitmask()
        if (
            problems := [matcher.get_error()]
            if matcher.is_error()
            else matcher.get_grammar_warnings()
        ):
            raise InputError(_first_problem(problems[0]))
        return Grammar(matcher)


def grammar_bytes(rules: str, max_num_tokens: int) -> int:
    """The compiled rules, the lexer's states, which are made as they are met, and the parser's rows."""
    compiled_bytes = min(COMPILE_BYTES, 8 * MiB + 512 * len(rules))
    return compiled_bytes + 1024 * _lexer_states(rules) + 256 * max_num_tokens


def _lexer_states(rules: str) -> int:
    """A string of bounded length needs new ones for each character that it counts."""
    longest = max(map(int, re.findall(r'"m(?:in|ax)Length": (\d{1,9})', rules)), default=0)
    return min(_MAX_LEXER_STATES, _LEXER_STATES + _STATES_PER_COUNTED_CHARACTER * longest)


def _vocabulary(backend: Any, vocabulary_size: int, eos_ids: Collection[int]) -> LLTokenizer:
    if not hasattr(backend, "backend_tokenizer"):
        raise InputError("it has no tokenizer.json")
    if not (ends := sorted(eos_ids)):
        raise InputError("it has no token that ends a text")
    size = max(vocabulary_size, len(backend))
    return LLTokenizer(backend.backend_tokenizer.to_str(), n_vocab=size, eos_token=ends)


def _first_problem(report: str) -> str:
    """Without its place in rules that the user never sees."""
    line = report.strip().partition("\n")[0]
    return (line.partition("): ")[2] if line.startswith("at ") else line)[:300] or line[:300]
