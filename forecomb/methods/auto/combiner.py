"""The `auto` method: an ensemble of three weighting rules with different failure modes, plus a correction."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np

from forecomb.arrays import BATCH_CELLS, Floats, split_into_batches
from forecomb.checks import check_flag, check_number
from forecomb.data.panel import Panel
from forecomb.engine.groups import SeriesGroups, group_series
from forecomb.engine.method import Blend
from forecomb.engine.outliers import FilteredHistory, filter_outliers
from forecomb.engine.quantile_pooling import EnsemblePooling, QuantilePooling
from forecomb.engine.tuning import Hyperparameter, HyperparameterSearch, set_defaults
from forecomb.engine.validation import ValidationSet, compute_budget_fraction
from forecomb.methods.auto.correction import CorrectionState, fit_coefficients
from forecomb.methods.auto.ensemble import EnsembleState, RuleFractions, compute_rule_weights
from forecomb.methods.auto.error_history import ErrorHistory
from forecomb.methods.auto.least_squares import solve_least_squares_weights
from forecomb.methods.auto.pooled_sums import ABSOLUTE, SQUARED, PooledSums
from forecomb.methods.auto.preprocessing import prepare_training_rows
from forecomb.methods.race.benchmark import RaceInputs, compute_benchmark
from forecomb.methods.race.combiner import Race, RaceState
from forecomb.methods.race.defaults import DEFAULT_POOLING
from forecomb.methods.race.duplicates import DuplicateClusters
from forecomb.methods.race.loss_statistics import LossStatistics
from forecomb.methods.race.loss_sums import COUNT
from forecomb.methods.race.options import RaceOptions
from forecomb.scoring.losses import SquaredError
from forecomb.threads import run_ranges

# Tuned constants, chosen on the real pools, the validation periods of M3 and M4, and simulated pools.
# The defaults give each of the three rules about 1/3.
_CENTRE = Hyperparameter("centre", 0.33, (0.0, 0.9), is_low_risk=True)
_GRADIENT = Hyperparameter("gradient", 0.5, (0.0, 1.0), is_low_risk=True)

# The pooled sums cover at most this many series, and fewer with many models.
_MAX_SAMPLED_SERIES = 4000


@dataclass(frozen=True)
class AutoState:
    race: RaceState
    ensemble: EnsembleState | None = None
    """None for a single model or a history of losses, where the race is used alone."""
    correction: CorrectionState | None = None
    """None without an ensemble, or if `correct` is False."""


@dataclass(frozen=True, kw_only=True)
class Auto(RaceOptions[AutoState]):
    """The average of the race, a trimmed mean and constrained least squares, corrected for common errors.

        weights  = centre · trimmed_mean + (1 − centre) · (gradient · least_squares + (1 − gradient) · race)
        combined = Σ weights · forecasts + correction

    It takes the options of the race. `tune` chooses `centre` and `gradient` if they are None.
    """

    centre: float | None = None
    """The fraction of the trimmed mean."""
    gradient: float | None = None
    """The fraction of the remainder that goes to constrained least squares."""
    correct: bool = True
    """Whether to add the correction to the weighted forecasts, and to recalibrate their quantiles."""

    ignores_ranks_in_reports = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("centre", self.centre, 0, 1)
        check_number("gradient", self.gradient, 0, 1)
        check_flag("correct", self.correct)

    @cached_property
    def race(self) -> Race:
        options = self.options()
        return Race(**{name: options[name] for name in Race.option_names(options) if name in options})

    @property
    def rule_fractions(self) -> RuleFractions:
        trimmed_mean = _CENTRE.default if self.centre is None else self.centre
        least_squares = (1 - trimmed_mean) * (_GRADIENT.default if self.gradient is None else self.gradient)
        return RuleFractions(1 - trimmed_mean - least_squares, trimmed_mean, least_squares)

    @property
    def quantile_pooling(self) -> QuantilePooling:
        return EnsemblePooling(recalibrate=self.correct)

    def tune(self, history: Panel) -> Self:
        race = replace(self.race, shared=self.pooling != 0) if self.shared is None else self.race
        search = race.create_search(history)
        return replace(self, **race.run_search(search).options())._tune_fractions(search)

    def fit(self, history: Panel) -> AutoState:
        filtered = filter_outliers(history.points())
        statistics = self.race.tracker.add_rows(None, filtered)
        return self._fit_ensemble(RaceState(statistics), filtered)

    def update(self, state: AutoState, new_rows: Panel) -> AutoState | None:
        filtered = filter_outliers(new_rows.points(), state.race.statistics.outlier_statistics)
        race_state = RaceState(self.race.tracker.add_rows(state.race.statistics, filtered))
        if state.ensemble is None:
            return AutoState(race_state)
        clusters = race_state.statistics.find_duplicates()
        sample = _sample_series(filtered.rows)
        error_history = None if state.correction is None else state.correction.error_history
        if not _has_same_structure(state.ensemble, clusters, sample):
            return None
        if error_history is not None and error_history.is_ahead_of(filtered.rows):
            return None
        return self._add_rows(race_state, filtered, clusters, sample, state.ensemble.sums, error_history)

    def apply(self, state: AutoState, rows: Panel) -> Blend:
        return self.replay(state, rows, None)

    def replay(self, state: AutoState, rows: Panel, arrivals: Panel | None) -> Blend:
        race_blend = self.race.apply(state.race, rows)
        ensemble, statistics = state.ensemble, state.race.statistics
        if ensemble is None:
            return race_blend
        correction = state.correction
        if correction is None or not correction.coefficients.any():
            correction = None
        elif arrivals is not None:
            new_rows, medians = prepare_training_rows(
                filter_outliers(arrivals, statistics.outlier_statistics), ensemble.clusters
            )
            correction = replace(
                correction, error_history=correction.error_history.buffer_rows(new_rows, medians)
            )

        # Each batch overwrites its race weights with those of the ensemble.
        weights, is_outlier = race_blend.weights, race_blend.left_out
        assert is_outlier is not None
        corrections = np.zeros(rows.n_rows)

        def combine_batch(start: int, stop: int) -> None:
            batch = slice(start, stop)
            rules = compute_rule_weights(
                ensemble,
                statistics,
                rows.points().take(np.arange(start, stop)),
                race_weights=weights[:, batch],
                is_outlier=is_outlier[:, batch],
                loss=self.race.tracker.loss,
            )
            weights[:, batch] = rules.mix(self.rule_fractions)
            if correction is not None:
                corrections[batch] = rules.coverage * correction.predict(
                    rules.merged_rows, rules.uses_squared_loss
                )

        run_ranges(combine_batch, split_into_batches(np.full(rows.n_rows, len(weights)), 2 * BATCH_CELLS))
        return Blend.of(rows, weights, correction=corrections if self.correct else None, left_out=is_outlier)

    def _tune_fractions(self, search: HyperparameterSearch) -> Self:
        """Choose `gradient` and `centre` where they are None, once the race is tuned."""
        # Least squares has one weight vector per group, so its default falls with the race's pooling.
        pooling_ratio = min((self.pooling or 0) / DEFAULT_POOLING, 1)
        gradient = _GRADIENT._replace(default=round(_GRADIENT.default * pooling_ratio, 2))
        hyperparameters = [item for item in (gradient, _CENTRE) if getattr(self, item.name) is None]
        initial = set_defaults(self, hyperparameters)
        if search.history.holds_losses:
            return initial

        @cache
        def predict_rules_once() -> Floats:
            return initial._predict_each_rule(search.validation)

        def predict(candidate: Auto) -> Floats:
            return np.array(candidate.rule_fractions) @ predict_rules_once()

        return search.tune(initial, hyperparameters, predict)

    def _predict_each_rule(self, validation: ValidationSet) -> Floats:
        """Return the uncorrected forecasts of each rule for the validation rows, as (3, n_rows)."""
        method = replace(self, correct=False, draws=self.race.reduce_draws().draws)
        history = validation.filtered_history
        filtered = history._replace(rows=history.rows.points())
        state = method._fit_ensemble(RaceState(method.race.tracker.add_rows(None, filtered)), filtered)
        race_blend = method.race.apply(state.race, validation.rows)
        assert state.ensemble is not None
        assert race_blend.left_out is not None
        rules = compute_rule_weights(
            state.ensemble,
            state.race.statistics,
            validation.rows,
            race_weights=race_blend.weights,
            is_outlier=race_blend.left_out,
            loss=method.race.tracker.loss,
        )
        single_rules = (RuleFractions(*unit_vector) for unit_vector in np.eye(3))
        return np.array(
            [Blend.of(validation.rows, rules.mix(fractions)).values for fractions in single_rules]
        )

    def _fit_ensemble(self, race_state: RaceState, filtered: FilteredHistory) -> AutoState:
        """Fit the ensemble and the correction to the rows that `race_state` was fitted to."""
        if filtered.rows.holds_losses or len(filtered.rows.models) == 1:
            return AutoState(race_state)
        clusters = race_state.statistics.find_duplicates()
        sums = PooledSums.create_empty(len(clusters.representatives))
        error_history = ErrorHistory.create_empty() if self.correct else None
        return self._add_rows(
            race_state, filtered, clusters, _sample_series(filtered.rows), sums, error_history
        )

    def _add_rows(
        self,
        race_state: RaceState,
        filtered: FilteredHistory,
        clusters: DuplicateClusters,
        sample: SeriesGroups,
        sums: PooledSums,
        error_history: ErrorHistory | None,
    ) -> AutoState:
        """Add the `filtered` rows to `sums` and `error_history`, and solve. `race_state` includes them."""
        rows, medians = prepare_training_rows(filtered, clusters)
        if error_history is not None:
            error_history = error_history.buffer_rows(rows, medians)
        loss = self.race.tracker.loss
        scales = (
            filtered.demand
            if loss is None
            else np.full(rows.n_rows, np.nan if loss == SquaredError() else 0.0)
        )
        sums = sums.add_rows(
            rows, medians, squared_loss_scales=scales, sample=sample, error_history=error_history
        )
        ensemble = EnsembleState(clusters, sample, sums, solve_least_squares_weights(sums.groups))
        if error_history is None:
            return AutoState(race_state, ensemble)
        coefficients = self._fit_correction(race_state.statistics, ensemble)
        return AutoState(
            race_state, ensemble, CorrectionState(error_history.flush_buffer(rows), coefficients)
        )

    def _fit_correction(self, statistics: LossStatistics, ensemble: EnsembleState) -> Floats:
        """Return the coefficients (2, N_FEATURES) of the correction under absolute and under squared loss.

        The sums do not contain the ensemble's past errors, since its weights vary by row. They are
        approximated by those of constant weights, with the race's benchmark also replacing the trimmed mean.
        """
        groups, group_sums = statistics.groups, ensemble.sums.groups
        group_count = len(groups.correlations)
        is_active = statistics.model_sums[:, COUNT].any(axis=0) | (not statistics.model_sums.any())
        inputs = RaceInputs.from_groups(
            groups.scores, np.arange(group_count), np.tile(is_active, (group_count, 1))
        )
        benchmarks = compute_benchmark(inputs, self.race.tracker, temperature=self.race.runner.temperature)
        benchmark = benchmarks[:, ensemble.clusters.representatives].mean(axis=0)
        fraction = self.rule_fractions.least_squares
        coefficients = []
        for loss_index in (ABSOLUTE, SQUARED):
            model_presence = group_sums.model_presence[loss_index::2].sum(axis=0)
            total_presence = group_sums.total_presence[loss_index::2].sum()
            # Rescale the benchmark so that it sums to 1 over the models present in a typical row.
            rescaled = np.minimum(benchmark * total_presence / (benchmark @ model_presence or np.inf), 1)
            least_squares = ensemble.least_squares_weights[loss_index::2].mean(axis=0)
            weights = fraction * least_squares + (1 - fraction) * rescaled
            coefficients.append(fit_coefficients(ensemble.sums.blocks, loss_index, weights))
        return np.array(coefficients)


def _sample_series(rows: Panel) -> SeriesGroups:
    return group_series(rows, int(_MAX_SAMPLED_SERIES * compute_budget_fraction(rows)))


def _has_same_structure(ensemble: EnsembleState, clusters: DuplicateClusters, sample: SeriesGroups) -> bool:
    """Return whether the sums of `ensemble` remain valid: the same clusters, and a sample that only grew."""
    previous = ensemble.sample
    sampled_count = len(previous.sampled_series)
    return (
        np.array_equal(ensemble.clusters.cluster_index, clusters.cluster_index)
        and np.array_equal(previous.sampled_series, sample.sampled_series[:sampled_count])
        and np.array_equal(previous.sample_weights, sample.sample_weights[:sampled_count])
        and np.array_equal(previous.group_index, sample.group_index[: len(previous.group_index)])
    )
