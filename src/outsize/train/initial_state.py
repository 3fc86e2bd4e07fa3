"""Where training starts from: a checkpoint of ours, the model's weights, or new ones."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

import torch

from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.model.initializer import fill_by_piece, uniform
from outsize.train.checkpoints import Checkpoint
from outsize.train.setup import TrainSetup
from outsize.train.strategy import SECTIONS


class InitialState:
    """The model's files stay open, and are only ever read."""

    def __init__(self, setup: TrainSetup, checkpoint: Checkpoint | None) -> None:
        self._units, self._checkpoint, self._seed = (
            setup.units,
            checkpoint,
            setup.train_config.seed,
        )
        self.initializer = setup.initializer
        self.index = {} if self.initializer else setup.bundle.source.index()
        self.stored: Mapping[str, StoredTensor] = {} if self.initializer else self._units.stored()
        self.sections = SECTIONS if checkpoint else 1
        """How many of the state's sections `read` gives."""
        with ExitStack() as stack:
            self.files = stack.enter_context(
                WeightFiles(files_of([*self.index.values(), *self.stored.values()]))
            )
            self._check_ties(setup.bundle.source.name)
            self._resources = stack.pop_all()

    def _check_ties(self, model: str) -> None:
        for name, stored in self.stored.items():
            if (tied := self.stored[self._units.ties[name][0]]) != stored:
                ours, theirs = torch.empty((2, min(4096, torch.Size(stored.shape).numel())))
                self.files.load_run(stored, 0, ours)
                self.files.load_run(tied, 0, theirs)
                if not ours.equal(theirs):
                    raise InputError(
                        f"The config of {model} ties {name} to {self._units.ties[name][0]}, but its files hold "
                        "different values for them. Set tie_word_embeddings to false."
                    )

    def read(self, section: int, name: str, first: int, target: torch.Tensor) -> None:
        """Implements `Read`."""
        if self._checkpoint:
            self._checkpoint.read(section, name, first, target)
        elif self.initializer:
            self.initializer.read(name, first, target)
        elif self._units.lora:  # as PEFT starts, so that the adapter changes nothing yet
            shape = self._units.trained[name]
            steps = (
                uniform(shape.numel(), shape[1] ** -0.5) if name.endswith("lora_A.weight") else []
            )
            fill_by_piece(name, self._seed, first, target, steps)
        else:
            self.files.load_run(self.stored[name], first, target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
