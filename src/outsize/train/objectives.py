"""What training minimises, as a function of each row's summed cross-entropy."""

from dataclasses import dataclass
from typing import Protocol

import torch


class Objective(Protocol):
    """The loss of one rank's rows of a step."""

    def summed_loss(self, row_losses: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """Return the loss of consecutive rows, before it is divided by the size of the step."""


class NextTokenObjective:
    """Supervised learning, in which the loss is the cross-entropy itself."""

    def summed_loss(self, row_losses: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """Return the sum of the rows' cross-entropies."""
        return row_losses.sum()


@dataclass(frozen=True)
class PreferenceObjective:
    """Direct preference optimization (arXiv 2305.18290).

    Rows come in pairs: a prompt with its chosen answer, and then with its rejected one. A row's
    cross-entropy is minus the log-probability of its answer.
    """

    beta: float
    reference_losses: torch.Tensor
    """Each row's cross-entropy under the model as it was before training."""

    def margins(self, row_losses: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """Return, for each pair, how much more the chosen answer is rewarded than the rejected."""
        reference_losses = self.reference_losses[first_row : first_row + len(row_losses)]
        rewards = self.beta * (reference_losses.to(row_losses) - row_losses)
        return rewards[0::2] - rewards[1::2]

    def summed_loss(self, row_losses: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """Return the logistic loss of the margins, summed over the pairs."""
        return -torch.nn.functional.logsigmoid(self.margins(row_losses, first_row)).sum()


@dataclass(frozen=True)
class BackwardSettings:
    """What a forward and backward pass differentiates."""

    objective: Objective
    loss_weight: float
    """What the objective's summed loss is multiplied by."""
    dropout_seed: int | None
    """None turns dropout off."""

    def backpropagate(self, row_losses: torch.Tensor, first_row: int) -> None:
        """Run autograd from the losses of consecutive rows."""
        loss = self.objective.summed_loss(row_losses, first_row)
        torch.autograd.backward(loss, torch.full_like(loss, self.loss_weight))
