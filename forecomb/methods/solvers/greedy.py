"""Greedy ensemble selection (Caruana, Niculescu-Mizil, Crew and Ksikes, 2004)."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.checks import check_count
from forecomb.jit import FASTMATH_FLAGS, kernel
from forecomb.methods.solvers.base import ErrorBatch, LossSolver, append_zero_intercept

# A loss is an improvement only below this multiple of the best one, so that rounding does not break ties.
_IMPROVEMENT_RATIO = 1 - 1e-10
_MAX_ROUNDS = 10_000


@dataclass(frozen=True, kw_only=True)
class GreedySelection(LossSolver):
    """Greedy ensemble selection with replacement: w = selection count / size (Caruana et al., 2004).

    Each round adds the model that minimizes the loss of the ensemble's mean. The result is the ensemble with
    the lowest loss over all rounds.
    """

    rounds: int = 100
    """The maximum ensemble size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("rounds", self.rounds, _MAX_ROUNDS)

    def solve(self, batch: ErrorBatch) -> Floats:
        is_squared = self.loss == "squared"
        weighted_errors = batch.errors * (np.sqrt(batch.row_weights) if is_squared else batch.row_weights)
        weights = _select_ensembles(
            weighted_errors, batch.offsets, batch.is_active, int(self.rounds), is_squared
        )
        return append_zero_intercept(weights)


@kernel(fastmath=FASTMATH_FLAGS)
def _select_ensembles(
    errors: Floats, offsets: Ints, is_active: Bools, rounds: int, is_squared: bool
) -> Floats:
    """Return the weights (n_problems, n_models) of the best ensemble, given `errors` (n_models, n_rows)."""
    weights = np.zeros(is_active.shape)
    selected_models = np.empty(rounds, np.int64)
    for problem in range(len(weights)):
        start, stop = offsets[problem], offsets[problem + 1]
        error_sums = np.zeros(stop - start)
        best_loss, best_size = np.inf, 1
        for ensemble_size in range(1, rounds + 1):
            best_model, round_loss = 0, np.inf
            for model in range(len(errors)):
                model_errors, loss = errors[model, start:stop], 0.0
                if is_squared:
                    for row in range(len(error_sums)):
                        loss += (error_sums[row] + model_errors[row]) ** 2
                else:
                    for row in range(len(error_sums)):
                        loss += abs(error_sums[row] + model_errors[row])
                if is_active[problem, model] and loss < _IMPROVEMENT_RATIO * round_loss:
                    best_model, round_loss = model, loss
            selected_models[ensemble_size - 1] = best_model
            model_errors = errors[best_model, start:stop]
            for row in range(len(error_sums)):
                error_sums[row] += model_errors[row]
            # Convert the loss of the summed errors to the loss of their mean.
            round_loss /= ensemble_size * ensemble_size if is_squared else ensemble_size
            if round_loss < _IMPROVEMENT_RATIO * best_loss:
                best_loss, best_size = round_loss, ensemble_size
        for index in range(best_size):
            weights[problem, selected_models[index]] += 1 / best_size
    return weights
