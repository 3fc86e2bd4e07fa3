"""Finds what training would learn from the first examples of its data. No weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from outsize.errors import InputError
from outsize.inference.startup.bundle import open_model
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.options import Options
from outsize.train.config import TrainConfig
from outsize.train.data.documents import Tokens
from outsize.train.data.encoding import token_ids
from outsize.train.data.shapes import DataRules
from outsize.train.data.survey import Survey
from outsize.train.data.token_dataset import TokenDataset
from outsize.utils.reporter import Reporter


class TextPiece(NamedTuple):
    """A run of tokens that all have a loss, or that all have none."""

    text: str
    num_tokens: int
    is_learned: bool


@dataclass(frozen=True)
class ShownExample:
    """An example as the model sees it."""

    pieces: list[TextPiece]
    rejected_pieces: list[TextPiece]
    """The second row of a preference pair. Other examples have none."""
    is_cut: bool


@dataclass(frozen=True)
class Preview:
    """The first examples of the data, and the counts of all its records."""

    examples: list[ShownExample]
    survey: Survey


def preview_data(
    model: str,
    options: Options,
    train_config: TrainConfig,
    data: str | int,
    fields: Mapping[str, str],
    num_examples: int,
    reporter: Reporter,
) -> Preview:
    """Read the data as training would, with only the model's config and tokenizer."""
    # With random weights, the files of the real ones are not even listed.
    bundle = open_model(model, replace(options, random_weights=True), reporter)
    assert bundle.text
    tokenizer = bundle.text.tokenizer
    if not tokenizer.exists and not isinstance(data, int):
        raise InputError(tokenizer.files.absence())
    rules = DataRules(
        fields=fields,
        takes_pairs=train_config.is_dpo,
        has_chat_template=tokenizer.has_chat_template,
    )
    dataset = TokenDataset(
        data,
        tokenizer,
        bundle.config.get_text_config(decoder=True).vocab_size,
        rules,
        seq_len=train_config.row_length(model, options.context or bundle.max_context),
        seed=train_config.seed,
        validation=0,
        reporter=reporter,
    )
    survey = dataset.survey(num_examples)
    examples = [
        ShownExample(
            pieces=_split_by_loss(example.tokens, tokenizer),
            rejected_pieces=_split_by_loss(example.rejected_tokens, tokenizer),
            is_cut=example.is_cut,
        )
        for example in survey.examples
    ]
    return Preview(examples, survey)


def _split_by_loss(tokens: Tokens | None, tokenizer: Tokenizer) -> list[TextPiece]:
    """Return the text of tokens, cut wherever the loss starts or stops."""
    if tokens is None:
        return []
    ids = token_ids(tokens).tolist()
    pieces = []
    num_tokens = 0
    num_characters = 0
    for is_learned, run in groupby((tokens >= 0).tolist()):
        run_length = len(list(run))
        num_tokens += run_length
        # A run that was decoded alone could lose the space that it starts with.
        text = _decode(ids[:num_tokens], tokenizer)
        pieces.append(TextPiece(text[num_characters:], run_length, is_learned))
        num_characters = len(text)
    return pieces


def _decode(ids: list[int], tokenizer: Tokenizer) -> str:
    if not tokenizer.exists:
        return tokenizer.decode(ids)
    return str(tokenizer.backend.decode(ids, clean_up_tokenization_spaces=False))
