"""Leaderboards of one evaluation or of several pooled evaluations, and the ranking across pools."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from forecomb.arrays import Ints, sum_segments
from forecomb.evaluation.evaluate import Evaluation
from forecomb.scoring.bootstrap import CONFIDENCE_LEVEL, ScoreSample
from forecomb.scoring.metrics import BIAS
from forecomb.scoring.significance_results import (
    SignificanceResults,
    assess_significance,
    join_significance_results,
)

# Fraction of the rows that a forecaster must forecast to be included in the significance tests.
_MIN_TESTED_COVERAGE = 0.8
# A forecaster with fewer rows than this is ranked last, unless it forecast half of all rows.
_MIN_RANKED_ROWS = 30
# The same limit as a fraction of all rows. The larger of the two limits applies.
_MIN_RANKED_COVERAGE = 0.02


@dataclass(frozen=True)
class SeriesScores:
    """The per-series scores of an evaluation. It holds no reference to the scored rows."""

    kinds: dict[str, str]
    """By forecaster name: "combiner", "baseline", "model", "specialist" or "rival"."""
    samples: dict[str, ScoreSample]
    """The per-series terms by metric name. The first metric determines the ranking."""
    missing_counts: Ints
    """Shape (n_forecasters, n_series): the number of rows without a forecast."""
    row_counts: Ints
    """Shape (n_series,): the number of scored rows."""
    unscaled_count: int
    """The number of series that are excluded from scaled metrics."""
    weight_statistics: pd.DataFrame
    """The columns `turnover` and `effective_models`, indexed by method name."""
    is_competition: bool
    point_methods: list[str]
    """The methods that ignore the models' quantiles."""
    point_weighted_methods: list[str]
    """The other methods that mostly weight models without quantiles."""

    @property
    def names(self) -> list[str]:
        return list(self.kinds)

    @property
    def ranking_metric(self) -> str:
        return next(iter(self.samples))

    def build_leaderboard(self) -> pd.DataFrame:
        """Return one row per forecaster, best first. Forecasters with too few forecasts are ranked last."""
        row_count = self.row_counts.sum()
        missing_counts = self.missing_counts.sum(axis=1)
        kinds, coverage = np.array(list(self.kinds.values()), object), 1 - missing_counts / row_count
        # A competition imputes missing forecasts, but a forecaster without any forecast has no score.
        is_unscored = self.is_competition & (missing_counts == row_count)
        scores = {
            metric: np.where(is_unscored, np.nan, sample.compute_scores())
            for metric, sample in self.samples.items()
        }
        if self.is_competition:
            # A specialist's series are not representative, so its score must not rank first.
            is_sparse = (kinds == "specialist") & (coverage < _MIN_TESTED_COVERAGE)
        else:
            min_rows = min(max(_MIN_RANKED_ROWS, _MIN_RANKED_COVERAGE * row_count), row_count / 2)
            is_sparse = row_count - missing_counts < min_rows
        # The last key of `lexsort` is the primary one.
        order = np.lexsort([is_sparse, *list(scores.values())[:2], missing_counts][::-1])
        # One frame is built from arrays, because `by` may need thousands of leaderboards.
        columns = {
            "method": np.array(self.names, object),
            "kind": kinds,
            "rank": np.argsort(order) + 1,
            **scores,
            "coverage": coverage,
            "n_missing": missing_counts,
            "n_unscaled": np.full(len(order), self.unscaled_count),
            **{
                name: values.to_numpy() for name, values in self.weight_statistics.reindex(self.names).items()
            },
        }
        return pd.DataFrame({name: values[order] for name, values in columns.items()})

    def test_significance(
        self, samples: list[ScoreSample], against: str | None = None
    ) -> tuple[pd.DataFrame, SignificanceResults | None]:
        """Return the leaderboard with significance columns, and the test results if a test is possible.

        Gaps are measured to `against`, or to the best forecaster if `against` is None.
        """
        table, metric = self.build_leaderboard(), self.ranking_metric
        tested_names = table["method"][is_comparable(table, against) & table[metric].notna()]
        significance = None
        if against in (None, *tested_names):
            significance = assess_significance(self.names, samples, among=tested_names, against=against)
        table = join_significance_results(table, metric, significance)
        if against is not None:
            # The point estimate of a gap is defined even where it was not tested.
            benchmark_score = table.set_index("method")[metric][against]
            table["gap"] = table["gap"].fillna(table[metric] - benchmark_score)
            table.insert(table.columns.get_loc("gap"), "ratio", table[metric] / benchmark_score)
        return table, significance


def is_comparable(leaderboard: pd.DataFrame, against: str | None) -> pd.Series:
    """Return the mask of testable forecasters. Mostly imputed losses would understate the variance."""
    has_coverage = leaderboard.get("coverage", 1) >= _MIN_TESTED_COVERAGE
    is_penalized_for_missing = (leaderboard["kind"] != "specialist") & ("owa" in leaderboard)
    return has_coverage | (leaderboard["method"] == against) | is_penalized_for_missing


def compute_series_scores(evaluation: Evaluation) -> SeriesScores:
    """Compute the per-series scores of `evaluation` under each of its metrics, and their bias."""
    rows, task, results = evaluation.rows, evaluation.task, evaluation.results
    kinds = (
        dict.fromkeys(evaluation.names, "model")
        | dict.fromkeys(results, "combiner")
        | dict.fromkeys(evaluation.baselines, "baseline")
        | dict.fromkeys(task.specialists, "specialist")
        | dict.fromkeys(task.rivals.models if task.rivals else (), "rival")
    )
    statistics = {name: (result.turnover, result.effective_models) for name, result in results.items()}
    point_methods = [name for name, result in results.items() if not result.combines_quantiles]
    is_unscaled = np.isnan(sum(evaluation.scales.values(), np.zeros(rows.n_series)))
    has_values = rows.holds_binary_probabilities or not rows.holds_probabilities
    metrics = {**task.metrics, "bias": BIAS} if has_values else task.metrics
    return SeriesScores(
        kinds=kinds,
        samples={name: evaluation.decompose_by_series(metric) for name, metric in metrics.items()},
        missing_counts=sum_segments(evaluation.find_missing(), rows.offsets),
        row_counts=rows.lengths,
        unscaled_count=int(is_unscaled[rows.lengths > 0].sum()),
        weight_statistics=pd.DataFrame.from_dict(
            statistics, "index", float, ["turnover", "effective_models"]
        ),
        is_competition=task.naive2 is not None,
        point_methods=point_methods if task.levels and task.rows.levels else [],
        point_weighted_methods=[
            name
            for name, result in results.items()
            if task.levels and result.combines_quantiles and result.weights_point_models
        ],
    )


def add_value_added(leaderboard: pd.DataFrame) -> pd.DataFrame:
    """Append `value_added`, which is `-gap`, and `is_significant`, which is missing without a test."""
    is_significant = (leaderboard["gap_low"] > 0) | (leaderboard["gap_high"] < 0)
    return leaderboard.assign(
        value_added=0 - leaderboard["gap"],
        is_significant=is_significant.astype("boolean").mask(leaderboard["gap_low"].isna()),
    )


def drop_baselines(leaderboards: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows of kind "baseline" from concatenated `leaderboards`, and renumber each one's ranks."""
    is_kept = leaderboards["kind"] != "baseline"
    leaderboard_index = (leaderboards["rank"] == 1).cumsum()[is_kept]
    ranks = leaderboard_index.groupby(leaderboard_index).cumcount() + 1
    return leaderboards[is_kept].assign(rank=ranks).reset_index(drop=True)


def concatenate_scores(groups: list[SeriesScores]) -> SeriesScores:
    """Concatenate the series of `groups`, keeping the forecasters that every group has."""
    first = groups[0]
    kinds = {name: kind for name, kind in first.kinds.items() if all(name in group.kinds for group in groups)}
    selections = [(group, [group.names.index(name) for name in kinds]) for group in groups]
    samples = {
        metric: replace(
            sample,
            numerators=np.dstack(
                [group.samples[metric].numerators[:, indices] for group, indices in selections]
            ),
            denominators=np.hstack([group.samples[metric].denominators for group in groups]),
        )
        for metric, sample in first.samples.items()
    }
    row_counts = np.hstack([group.row_counts for group in groups])
    statistic_sums = sum(len(group.row_counts) * group.weight_statistics for group in groups)
    return replace(
        first,
        kinds=kinds,
        samples=samples,
        missing_counts=np.hstack([group.missing_counts[indices] for group, indices in selections]),
        row_counts=row_counts,
        unscaled_count=sum(group.unscaled_count for group in groups),
        point_weighted_methods=[
            name for name in kinds if any(name in group.point_weighted_methods for group in groups)
        ],
        weight_statistics=statistic_sums / len(row_counts),
    )


def rank_across_pools(ratios: pd.DataFrame) -> pd.DataFrame:
    """Rank methods by the geometric mean of their error `ratios` (n_methods, n_pools) to the benchmark.

    The interval is Student's t interval of the log ratios, with the pools as independent observations. The
    win rate is the fraction of pairwise comparisons on a pool that a method wins, where a tie counts 0.5.
    A method without a score on a pool loses its comparisons there, and its geometric mean is NaN.
    """
    from scipy.special import stdtrit

    method_count, pool_count = ratios.shape
    log_ratios = np.log(ratios.clip(lower=1e-300))
    log_mean = log_ratios.mean(axis=1, skipna=False)
    half_width = stdtrit(pool_count - 1, (1 + CONFIDENCE_LEVEL) / 2) * log_ratios.sem(axis=1)
    win_counts = method_count - log_ratios.round(9).rank(na_option="bottom")
    ranking = {
        "geometric_mean": np.exp(log_mean),
        "low": np.exp(log_mean - half_width),
        "high": np.exp(log_mean + half_width),
        "win_rate": win_counts.mean(axis=1) / (method_count - 1),
        "worst": ratios.max(axis=1, skipna=False),
        "worst_pool": ratios.fillna(np.inf).idxmax(axis=1),
    }
    return pd.DataFrame(ranking).sort_values("geometric_mean", kind="stable").reset_index(names="method")
