"""Predict the combination's error by ridge regression, shrunk by its walk-forward gain."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.data.panel import Panel
from forecomb.methods.auto.error_history import MAE_FEATURE, N_FEATURES, ErrorHistory
from forecomb.methods.auto.pooled_sums import BLOCKS_PER_HISTORY, BlockSums
from forecomb.methods.auto.preprocessing import compute_dispersions, compute_medians

# Tuned constants, chosen on the real pools, the validation periods of M3 and M4, and simulated pools.
# The candidate ridge penalties, in rows.
_RIDGE_ROW_COUNTS = np.array([1.0, 10.0, 100.0, 1000.0])
# The minimum ridge penalty, as a fraction of a feature's sum of squares.
_MIN_RELATIVE_PENALTY = 1e-4
# The number of most recent blocks on which the candidates are validated.
_MAX_VALIDATION_BLOCKS = 48
# A block's gain is weighted by (its period / the last period) ** this.
_GAIN_RECENCY_EXPONENT = 3
# With n independent blocks, the correction starts at z = _Z_THRESHOLD + _FEW_BLOCKS_PENALTY / n.
_Z_THRESHOLD = 0.5
_FEW_BLOCKS_PENALTY = 2.0
# A candidate's weight is proportional to its excess gain ** this.
_CANDIDATE_WEIGHT_EXPONENT = 4
# A correction is clipped at this multiple of the larger of the recent MAE and the models' dispersion.
_MAX_CORRECTION_RATIO = 4.0


@dataclass(frozen=True)
class CorrectionState:
    error_history: ErrorHistory
    coefficients: Floats
    """Shape (2, N_FEATURES): under absolute loss and under squared loss."""

    def predict(self, rows: Panel, uses_squared_loss: Bools) -> Floats:
        """Return the correction of each of `rows`, whose duplicate models must be merged."""
        medians = compute_medians(rows)
        dispersions = compute_dispersions(rows.forecasts, medians)
        features = self.error_history.compute_features(np.arange(rows.n_series), rows, medians, dispersions)
        under_absolute, under_squared = np.einsum("kf,rf->kr", self.coefficients, features)
        limit = _MAX_CORRECTION_RATIO * np.maximum(features[:, MAE_FEATURE], dispersions)
        return np.where(uses_squared_loss, under_squared, under_absolute).clip(-limit, limit)


def fit_coefficients(all_blocks: BlockSums, loss_index: int, model_weights: Floats) -> Floats:
    """Regress the error of the combination with `model_weights` on the features, for one of the two losses.

    For each ridge penalty, each recent block is predicted from the blocks that were known at its origins.
    The result (N_FEATURES,) mixes the penalties' final coefficients by `_weight_candidates`.
    """
    blocks = BlockSums(*(array[loss_index::2] for array in all_blocks))
    nonempty = np.flatnonzero(blocks.row_count)
    if len(nonempty) < 2:
        return np.zeros(N_FEATURES)
    row_counts = blocks.row_count[nonempty]
    periods = blocks.period_sum[nonempty] / row_counts
    steps = blocks.step_sum[nonempty] / row_counts
    # XᵀX and Xᵀe for each block, where e = d_y − Σ model_weights · d_i is the error of the combination.
    products = blocks.feature_products
    grams = products[nonempty, :, :N_FEATURES]
    moments = (products[:, :, -1] - products[:, :, N_FEATURES:-1] @ model_weights)[nonempty]

    last_known_block = np.searchsorted(periods, periods - steps + 1e-6, "right") - 1
    validated = np.flatnonzero(last_known_block >= 0)[-_MAX_VALIDATION_BLOCKS:]
    last_blocks = np.append(last_known_block[validated], len(nonempty) - 1)

    # Blocks are weighted by their period number, so that the distant past loses influence on any time scale.
    training_grams = np.cumsum(periods[:, None, None] * grams, axis=0)[last_blocks]
    training_moments = np.cumsum(periods[:, None] * moments, axis=0)[last_blocks]
    effective_row_counts = np.cumsum(row_counts * periods) ** 2 / np.cumsum(row_counts * periods**2)
    square_sums = training_grams.diagonal(axis1=1, axis2=2)
    relative_penalties = (
        _RIDGE_ROW_COUNTS[:, None] / effective_row_counts[last_blocks] + _MIN_RELATIVE_PENALTY
    )
    is_zero_feature = square_sums < 1e-12 * periods[last_blocks, None]
    penalties = relative_penalties[..., None] * square_sums + is_zero_feature
    systems = training_grams + penalties[..., None] * np.eye(N_FEATURES)
    # Shape (n_candidates, n_validated + 1, N_FEATURES).
    coefficients = np.linalg.solve(systems, training_moments[None, ..., None])[..., 0]
    walk_forward, final = coefficients[:, :-1], coefficients[:, -1]

    # The reduction in squared error is ‖e‖² − ‖e − X·β‖² = βᵀ·(2·Xᵀe − XᵀX·β).
    fitted_moments = np.einsum("bij,cbj->cbi", grams[validated], walk_forward)
    gains = (walk_forward * (2 * moments[validated] - fitted_moments)).sum(axis=2)
    gains *= (periods[validated] / periods[-1]) ** _GAIN_RECENCY_EXPONENT
    # Multi-step forecasts make the errors of this many consecutive blocks dependent.
    block_lengths = np.maximum(periods / BLOCKS_PER_HISTORY, 1)
    overlaps = np.maximum(steps / block_lengths, 1)[validated]
    return _weight_candidates(gains, overlaps) @ final


def _weight_candidates(gains: Floats, overlaps: Floats) -> Floats:
    """Weight the candidates by their `gains` (n_candidates, n_blocks). The weights sum to at most 1.

    With excess = max(gain − z_threshold · standard_error, 0), a weight is proportional to
    excess ** _CANDIDATE_WEIGHT_EXPONENT · exp(−z²), where z is the candidate's standardized deficit to the
    one with the largest excess. It is then shrunk by min(excess / standard_error, 1).
    """
    standard_errors = np.sqrt(gains**2 @ overlaps) + 1e-12
    independent_block_count = max((1 / overlaps).sum(), 0.1)
    z_threshold = _Z_THRESHOLD + _FEW_BLOCKS_PENALTY / independent_block_count
    excess_gains = np.maximum(gains.sum(axis=1) - z_threshold * standard_errors, 0)
    if not excess_gains.any():
        return np.zeros(len(gains))
    deficits = gains[excess_gains.argmax()] - gains
    squared_z_scores = np.maximum(deficits.sum(axis=1), 0) ** 2 / (deficits**2 @ overlaps + 1e-24)
    weights = np.exp(-squared_z_scores) * (excess_gains / excess_gains.max()) ** _CANDIDATE_WEIGHT_EXPONENT
    return weights / weights.sum() * np.minimum(excess_gains / standard_errors, 1)
