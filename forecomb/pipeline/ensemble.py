"""The ensemble of pooling rules behind `EnsemblePooling`.

The models are weighted by their past interval scores and pooled by five rules. The rules are then averaged
by their own out-of-sample interval scores.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.calibration.rounds import Rounds, compute_scale_free_weights, split_into_rounds
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import (
    ModelQuantiles,
    compute_interval_scores,
    prepare_model_quantiles,
)
from forecomb.distributions.pooling import pool_by_mean, pool_by_median, pool_by_mixture
from forecomb.methods.order_statistics import compute_model_medians
from forecomb.methods.quantiles.crps import learn_level_weights, pool_by_level
from forecomb.methods.quantiles.score_weights import (
    SeriesScores,
    compute_deduplication_weights,
    compute_pooled_log_losses,
    compute_score_weights,
    compute_series_scores,
    compute_series_scores_in_batches,
)

# Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs.
# The prior weights of the linear pool, the mean, the median, CRPS learning, and the mean by series weights.
_PRIOR_RULE_WEIGHTS = np.array([0.4, 0.1, 0.1, 0.3, 0.1])
# A prior weight is multiplied by the rule's loss to minus this power,
_RULE_LOSS_EXPONENT = 20.0
# which is phased in linearly over this many full rounds.
_RULE_WARMUP_ROUNDS = 3.0


class PooledQuantiles(NamedTuple):
    models: ModelQuantiles
    quantiles: Floats
    """Shape (n_levels, n_rows), at the levels of `models`."""
    weights: Floats
    """Shape (n_rows, n_models)."""
    series_bias: Floats
    entries: Ints
    """Shape (n_rows,): the entry of the running tables that each row used."""


class _RuleOutputs(NamedTuple):
    quantiles: Floats
    """Shape (n_rows, n_rules, n_levels)."""
    model_weights: list[Floats]
    """For each rule, shape (n_rows, n_models)."""

    def average(self, rule_weights: Floats) -> tuple[Floats, Floats]:
        """Return the mean quantiles and model weights under `rule_weights` (n_rows, n_rules)."""
        weights = np.zeros_like(self.model_weights[0])
        for rule_weight, model_weights in zip(rule_weights.T, self.model_weights, strict=True):
            weights += rule_weight[:, None] * model_weights
        return np.einsum("rc,rcl->lr", rule_weights, self.quantiles), weights


@dataclass(frozen=True)
class _RuleTables:
    """Running tables of the models' pooled log relative losses and of their CRPS learning factors."""

    log_relative_loss: Floats
    level_weights: Floats

    def apply_rules(
        self,
        models: ModelQuantiles,
        entries: Ints,
        deduplication_weights: Floats,
        series_scores: SeriesScores,
    ) -> _RuleOutputs:
        pooled_loss = self.log_relative_loss[entries]
        series_loss = pooled_loss + series_scores.shrinkage_factor * (
            series_scores.log_relative_loss - pooled_loss
        )
        weights = compute_score_weights(pooled_loss, deduplication_weights)
        series_weights = compute_score_weights(series_loss, deduplication_weights)
        crps_quantiles, crps_weights = pool_by_level(models, weights, self.level_weights, entries)
        quantiles = (
            pool_by_mixture(models, weights),
            pool_by_mean(models, weights),
            pool_by_median(models, weights),
            crps_quantiles,
            pool_by_mean(models, series_weights),
        )
        model_weights = [weights, weights, weights, crps_weights, series_weights]
        return _RuleOutputs(np.stack([rule.T for rule in quantiles], axis=1), model_weights)


@dataclass(frozen=True)
class QuantileEnsemble:
    sample: Panel
    rounds: Rounds
    tables: _RuleTables
    rule_weights: Floats
    """The running table (n_rounds + 1, n_rules)."""
    out_of_sample: PooledQuantiles
    """The ensemble's forecasts of `sample`."""

    def predict(self, history: Panel, rows: Panel, origins: Ints) -> PooledQuantiles:
        """Pool the quantiles of `rows`, each with the statistics of `history` available at its origin."""
        entries = self.rounds.count_completed(origins)
        if _has_same_forecasts(rows, self.sample) and np.array_equal(entries, self.out_of_sample.entries):
            return self.out_of_sample
        models, series_scores = (
            prepare_model_quantiles(rows, history.levels),
            compute_series_scores_in_batches(history, rows),
        )
        outputs = self.tables.apply_rules(
            models, entries, compute_deduplication_weights(models), series_scores
        )
        return PooledQuantiles(
            models, *outputs.average(self.rule_weights[entries]), series_scores.bias, entries
        )


def fit_quantile_ensemble(sample: Panel, extra_levels: tuple[float, ...]) -> QuantileEnsemble:
    """Fit the running tables on `sample`, at its levels and `extra_levels`."""
    rounds, models = split_into_rounds(sample), prepare_model_quantiles(sample, extra_levels)
    entries = rounds.completed_at_origin
    losses = models.compute_interval_scores(sample.y)
    median_losses = compute_model_medians(losses)
    # Distributions are scored in their own units, as in a forecast hub; point forecasts per series.
    if sample.holds_distributions:
        row_weights = rounds.compute_capping_weights(median_losses)
    else:
        row_weights = compute_scale_free_weights(sample, median_losses)
    log_relative_loss = compute_pooled_log_losses(losses, median_losses, row_weights, rounds)
    deduplication_weights = compute_deduplication_weights(models)
    prior_weights = compute_score_weights(log_relative_loss[entries], deduplication_weights)
    tables = _RuleTables(
        log_relative_loss, learn_level_weights(models, sample.y, prior_weights, row_weights, rounds)
    )
    series_scores = compute_series_scores(sample, models, sample)
    outputs = tables.apply_rules(models, entries, deduplication_weights, series_scores)
    rule_losses = compute_interval_scores(outputs.quantiles, models.levels, sample.y)
    rule_weights = _compute_rule_weights(rule_losses, row_weights, rounds)
    out_of_sample = PooledQuantiles(
        models, *outputs.average(rule_weights[entries]), series_scores.bias, entries
    )
    return QuantileEnsemble(sample, rounds, tables, rule_weights, out_of_sample)


def _compute_rule_weights(losses: Floats, row_weights: Floats, rounds: Rounds) -> Floats:
    """Return the running table of the rules' weights, from their `losses` (n_rows, n_rules)."""
    is_scored = ~np.isnan(losses.sum(axis=1, keepdims=True))
    loss_sums = rounds.accumulate(rounds.sum_by_round(np.where(is_scored, losses, 0) * row_weights[:, None]))
    log_losses = np.log(loss_sums + 1e-300)
    exponent = _RULE_LOSS_EXPONENT * np.minimum(
        rounds.count_effective_rounds(is_scored) / _RULE_WARMUP_ROUNDS, 1
    )
    weights = _PRIOR_RULE_WEIGHTS * np.exp(-exponent * (log_losses - log_losses.min(axis=1, keepdims=True)))
    return weights / weights.sum(axis=1, keepdims=True)


def _has_same_forecasts(rows: Panel, sample: Panel) -> bool:
    """Return whether `rows` equal `sample` bit for bit, as when a history of moderate size is replayed."""
    return (rows.levels, rows.n_rows) == (sample.levels, sample.n_rows) and all(
        np.array_equal(getattr(rows, name).view(np.int64), getattr(sample, name).view(np.int64))
        for name in ("offsets", "ds", "cutoff", "forecasts", "quantiles")
    )
