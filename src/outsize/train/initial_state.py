"""Where training starts from: a checkpoint of ours, the model's weights, or new random ones."""

from collections.abc import Mapping
from contextlib import ExitStack
from math import prod
from typing import Self

import torch

from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.model import patches
from outsize.model.initializer import fill_by_piece, uniform
from outsize.model.loaded_ops import load_whole_tensors
from outsize.model.training_model import TrainingModel
from outsize.train.checkpoints import Checkpoint
from outsize.train.setup import TrainSetup
from outsize.train.state_format import NUM_SECTIONS

_TIE_SAMPLE_VALUES = 4096  # How many values of two tied tensors are compared.


class InitialState:
    """Reads the values that training starts with.

    The model's files stay open until the `with` block ends, and are only ever read.
    """

    def __init__(self, setup: TrainSetup, checkpoint: Checkpoint | None) -> None:
        self._units = setup.units
        self._seed = setup.train_config.seed
        self._checkpoint = checkpoint
        self.initializer = setup.initializer
        """Makes the weights when training from scratch. Then there are no files."""
        self.index: Mapping[str, StoredTensor] = {}
        """The files' tensors, by their keys in the files."""
        self.stored: Mapping[str, StoredTensor] = {}
        """The files' tensors, by the names of the model's parameters."""
        if not self.initializer:
            self.index = setup.bundle.source.index()
            self.stored = self._units.stored()
        self.num_sections = NUM_SECTIONS if checkpoint else 1
        """How many sections of the state `read` can give. Only a checkpoint has moments."""
        paths = files_of([*self.index.values(), *self.stored.values()])
        with ExitStack() as stack:
            self.files = stack.enter_context(WeightFiles(paths))
            self._check_ties(setup.bundle.source.name)
            self._resources = stack.pop_all()

    def _check_ties(self, model_name: str) -> None:
        """Raise `InputError` if the files hold different values for tensors that are tied."""
        for name, stored in self.stored.items():
            tied_name = self._units.canonical_name(name)
            tied = self.stored[tied_name]
            if tied != stored and not self._read_sample(stored).equal(self._read_sample(tied)):
                raise InputError(
                    f"The config of {model_name} ties {name} to {tied_name}, but its files hold "
                    "different values for them. Set tie_word_embeddings to false."
                )

    def _read_sample(self, stored: StoredTensor) -> torch.Tensor:
        sample = torch.empty(min(_TIE_SAMPLE_VALUES, prod(stored.shape)))
        self.files.load_run(stored, 0, sample)
        return sample

    def build_model(self, device: torch.device) -> TrainingModel:
        """Build the model, with its buffers and frozen vectors on `device` and no other weights."""
        training_model = self._units.build_model()
        if device.type == "cuda":
            patches.repeat_keys_for_sdpa(training_model.meta_model.model)
        load_whole_tensors(
            training_model.meta_model, self._units.fixed_names, self.stored, self.files, device
        )
        return training_model

    def read(self, section: int, name: str, first: int, target: torch.Tensor) -> None:
        """Fill the flat `target` from a section of a trained tensor's state, from value `first`."""
        if self._checkpoint:
            self._checkpoint.read(section, name, first, target)
        elif self.initializer:
            self.initializer.read(name, first, target)
        elif self._units.lora:
            self._initialize_lora(name, first, target)
        else:
            self.files.load_run(self.stored[name], first, target)

    def read_reference(self, name: str, first: int, target: torch.Tensor) -> None:
        """Fill the flat `target` with values that make the model what it was before training."""
        if self._units.lora:
            target.zero_()
        else:
            self.files.load_run(self.stored[name], first, target)

    def _initialize_lora(self, name: str, first: int, target: torch.Tensor) -> None:
        """Make A uniform and B zero, as PEFT does, so that a new adapter changes nothing."""
        steps = []
        if ".lora_A." in name:
            shape = self._units.trained[name]  # [rank, inputs], or a stack of those
            steps = uniform(shape.numel(), shape[-1] ** -0.5)
        fill_by_piece(name, self._seed, first, target, steps)

    def read_untrained(self, key: str, first: int, target: torch.Tensor) -> None:
        """Fill the flat `target` from a tensor that is not trained, given its key in the files."""
        if self.initializer:
            self.initializer.read(key, first, target)
        else:
            self.files.load_run(self.index[key], first, target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
