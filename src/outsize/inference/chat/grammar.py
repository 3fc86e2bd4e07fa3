"""Constrains sampling to a grammar with llguidance, within limits that bound its memory."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from outsize.errors import InputError, OutsizeError, first_line
from outsize.utils.units import MiB

COMPILE_BYTES = 32 * MiB
"""The most RAM that compiling takes. The worst schema found within the limits below took 23 MiB."""

VOCABULARY_BYTES_PER_TOKEN = 1280
"""The most RAM that building a `GrammarCompiler` takes, for each token of the vocabulary."""

_MAX_RULE_CHARACTERS = 64 * 1024
_MAX_SYMBOLS = 20_000
_MIN_LEXER_STATES = 10_000
_MAX_LEXER_STATES = 50_000
_LEXER_STATES_PER_COUNTED_CHARACTER = 4

# The syntax of calls alone took 0.3 MiB with one tool, and 1 MiB with a hundred.
_SIMPLE_BYTES = MiB
_SIMPLE_BYTES_PER_RULE_CHARACTER = 128
_MIN_COMPILED_BYTES = 8 * MiB
_COMPILED_BYTES_PER_RULE_CHARACTER = 512
_BYTES_PER_LEXER_STATE = 1024
_PARSER_BYTES_PER_TOKEN = 256

_LENGTH_BOUND = re.compile(r'"m(?:in|ax)Length": (\d{1,9})')
_MAX_PROBLEM_CHARACTERS = 300


class Grammar:
    """A compiled grammar, and how far one answer has come in it."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: torch.Tensor) -> None:
        """Set the logits of the tokens that may not come next to -inf, in place.

        An end-of-sequence token is allowed only once the text is complete.
        """
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        allowed = np.unpackbits(bitmask, count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)

    def accept(self, token: int) -> None:
        """Advance past the token that was sampled."""
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            problem = _first_problem(self._matcher.get_error())
            raise OutsizeError(f"The answer could not be held to its schema: {problem}")


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary. `backend` is its transformers tokenizer.

    A tokenizer that llguidance cannot use is not an error here, since most requests need no
    grammar. Check `unavailable_reason` before compiling.
    """

    def __init__(self, backend: Any, vocabulary_size: int, eos_ids: Collection[int]) -> None:
        self.unavailable_reason = ""
        self.special_ids: dict[str, int] = {}
        """By their text, the tokens that a grammar can match only by id."""
        try:
            self._vocabulary = _load_vocabulary(backend, vocabulary_size, eos_ids)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in Rust is not an Exception.
            self.unavailable_reason = first_line(error)
            return
        for text, token in backend.get_added_vocab().items():
            if self._vocabulary.is_special_token(token):
                self.special_ids[text] = token

    def compile(self, rules: str) -> Grammar:
        """Compile `rules`, which are in llguidance's dialect of Lark.

        Warnings raise `InputError` as errors do, so that a schema is never enforced only in part.
        """
        if len(rules) > _MAX_RULE_CHARACTERS:
            raise InputError(
                f"its grammar has {len(rules):,} characters, "
                f"and the most is {_MAX_RULE_CHARACTERS:,}"
            )
        limits = LLParserLimits(
            max_lexer_states=_max_lexer_states(rules),
            max_grammar_size=_MAX_SYMBOLS,
            verbose_errors=False,
        )
        definition = LLMatcher.grammar_from_lark(rules)
        matcher = LLMatcher(self._vocabulary, definition, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some errors show only when the first mask is computed.
        if matcher.is_error():
            raise InputError(_first_problem(matcher.get_error()))
        if warnings := matcher.get_grammar_warnings():
            raise InputError(_first_problem(warnings[0]))
        return Grammar(matcher)


def max_grammar_bytes(rules: str, max_new_tokens: int, *, has_schema: bool = True) -> int:
    """Return the most RAM that one `Grammar` takes during an answer of `max_new_tokens`.

    Rules that have none of the user's schemas are simple, and so their lexer stays small.
    """
    parser_bytes = _PARSER_BYTES_PER_TOKEN * max_new_tokens
    if not has_schema:
        return _SIMPLE_BYTES + _SIMPLE_BYTES_PER_RULE_CHARACTER * len(rules) + parser_bytes
    compiled_bytes = _MIN_COMPILED_BYTES + _COMPILED_BYTES_PER_RULE_CHARACTER * len(rules)
    # The lexer makes its states as the answer reaches them, and the parser adds rows as it goes.
    lexer_bytes = _BYTES_PER_LEXER_STATE * _max_lexer_states(rules)
    return min(COMPILE_BYTES, compiled_bytes) + lexer_bytes + parser_bytes


def _max_lexer_states(rules: str) -> int:
    """Return the lexer's limit. A string of bounded length needs new states for each character."""
    longest_bound = max(map(int, _LENGTH_BOUND.findall(rules)), default=0)
    num_states = _MIN_LEXER_STATES + _LEXER_STATES_PER_COUNTED_CHARACTER * longest_bound
    return min(_MAX_LEXER_STATES, num_states)


def _load_vocabulary(backend: Any, vocabulary_size: int, eos_ids: Collection[int]) -> LLTokenizer:
    if not hasattr(backend, "backend_tokenizer"):
        raise InputError("it has no tokenizer.json")
    if not eos_ids:
        raise InputError("it has no token that ends a text")
    return LLTokenizer(
        backend.backend_tokenizer.to_str(),
        n_vocab=max(vocabulary_size, len(backend)),
        eos_token=sorted(eos_ids),
    )


def _first_problem(report: str) -> str:
    """Return a report's first line, without its location in rules that the user never sees."""
    problem = report.strip().partition("\n")[0]
    if problem.startswith("at "):
        problem = problem.partition("): ")[2] or problem
    return problem[:_MAX_PROBLEM_CHARACTERS]
