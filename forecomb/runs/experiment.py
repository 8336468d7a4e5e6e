"""Execution of one group of a run: backtest or read its forecasts, combine them, and score the results."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from forecomb.data.panel import Panel
from forecomb.distributions.levels import RequestedLevels, parse_requested_levels
from forecomb.engine.method import Method
from forecomb.errors import InputError
from forecomb.evaluation.evaluate import Evaluation, evaluate
from forecomb.evaluation.leaderboard import compute_series_scores
from forecomb.evaluation.resampling import build_bootstrap_samples
from forecomb.evaluation.results import MethodResult, summarize_combination
from forecomb.report.details import add_details
from forecomb.report.text import replace_control_characters
from forecomb.runs.backtesting import BacktestSplit
from forecomb.runs.competition import (
    GroupLabels,
    build_competition_task,
    build_group_section,
    get_period_name,
)
from forecomb.runs.config import Config
from forecomb.runs.group_result import GroupResult, build_group_result
from forecomb.runs.groups import LoadedGroup, make_group_loaders, select_groups
from forecomb.runs.m4.sweep import run_sweep, validate_series_count
from forecomb.runs.manifest import FailureEntry
from forecomb.runs.pools import LoadedPool, read_pool, run_pool


class Experiment:
    """A config with the options of one run. The constructor validates the models and the methods."""

    def __init__(
        self,
        config: Config,
        data_dir: Path,
        *,
        validation: bool,
        jobs: int | None,
        scheduler: str | None,
        progress: bool,
    ) -> None:
        self.config = config
        self.data_dir = data_dir
        self.validation = validation
        self.jobs = jobs
        self.progress = progress
        # Without earlier origins there are no residuals to estimate quantiles from.
        self.requested_levels = (
            parse_requested_levels(config.levels, config.quantiles) if config.origins else RequestedLevels()
        )
        self.pipeline = config.build_pipeline(
            store=data_dir / "store", jobs=jobs, scheduler=scheduler, progress=progress
        )
        self.methods = config.build_methods(tuple(spec.name for spec in self.pipeline.pool))

    def print_progress(self, message: str) -> None:
        if self.progress:
            print(replace_control_characters(message), file=sys.stderr)

    def make_loaders(
        self, requested_groups: list[str] | None
    ) -> Mapping[str, Callable[[], LoadedGroup | LoadedPool]]:
        """Return one loader per group, so that a group that fails to load does not prevent the others."""
        pools = self.config.get_pools_by_name()
        if not pools:
            return make_group_loaders(
                self.config, requested_groups, self.data_dir, validation=self.validation
            )
        if self.validation:
            raise InputError("validation=True cannot be used with `pools`, which have no validation period.")
        names = select_groups(self.config, requested_groups, tuple(pools))
        return {name: partial(read_pool, name, pools[name], self.config) for name in names}

    def run_group(self, loaded: LoadedGroup | LoadedPool) -> GroupResult:
        if isinstance(loaded, LoadedGroup):
            return self._run_backtest(loaded)
        rows = loaded.task.rows
        self.print_progress(f"{loaded.name}: {rows.n_series:,} series, {len(rows.models):,} models")
        return run_pool(loaded, self.methods, jobs=self.jobs, progress=self.progress)

    def _run_backtest(self, loaded: LoadedGroup) -> GroupResult:
        sweep, group = self.config.sweep, loaded.group
        if sweep is not None:
            validate_series_count(sweep, len(group.train))
        counts = f"up to {len(self.pipeline.pool)} models, {len(self.methods)} methods"
        self.print_progress(f"{loaded.title}: {loaded.extent}, {counts}")
        assert group.test_ds is not None
        split = self.pipeline.backtest(
            group.train, group.horizon, group.test_ds, self.requested_levels.levels
        )
        if split.reused:
            self.print_progress(f"Reused {split.reused} of {split.reused + split.fitted} shards.")

        # The test values are attached only after the backtest.
        test_rows = replace(split.future, y=group.test.ravel())
        extent, notes, trials = loaded.extent, [], None
        if sweep is None:
            evaluation = self._evaluate_methods(split, test_rows)
        else:
            trials, evaluation = run_sweep(test_rows, self.methods, sweep, self.config.seed)
            trials.insert(0, "group", group.name)
            notes = [
                f"The sweep samples from {extent}. These weights are fitted on all that are not held out."
            ]
            extent = f"{sweep.held_out:,} held-out series"

        scores = compute_series_scores(evaluation)
        scope = f"{extent}, {get_period_name(self.validation)}"
        labels = GroupLabels(group.dataset, group.name, is_complete=group.is_complete and sweep is None)
        section = build_group_section(
            scores, build_bootstrap_samples(evaluation), scope, labels, self.config.against
        )
        section = add_details(section, evaluation, loaded.time_encoding)
        failures = {
            model: FailureEntry(missing=failure.missing, reason=failure.reason, series=failure.series)
            for model, failure in split.failures.items()
        }
        failure_messages = [
            f"{model} failed in {failure.missing:,} of its fits, first on {failure.series}: {failure.reason}"
            for model, failure in split.failures.items()
        ]
        section = replace(section, notes=notes + section.notes, failures=failure_messages + section.failures)
        result = build_group_result(
            group.name,
            evaluation,
            loaded.time_encoding,
            section,
            scores,
            {"failures": failures, "extent": loaded.extent, "fingerprint": group.compute_fingerprint()},
        )
        return replace(result, trials=trials)

    def _evaluate_methods(self, split: BacktestSplit, test_rows: Panel) -> Evaluation:
        observed_indices = np.flatnonzero(~np.isnan(test_rows.y))
        if not len(observed_indices):
            raise InputError(f"No series has an actual in the {get_period_name(self.validation)}.")
        task = build_competition_task(
            split.history, test_rows.take(observed_indices), self.requested_levels, self.config.metric
        )
        restricted_models = {spec.name for spec in self.pipeline.pool if spec.is_restricted}
        specialists = tuple(
            name
            for name, forecasts in zip(test_rows.models, test_rows.forecasts, strict=True)
            if name in restricted_models and np.isnan(forecasts).any()
        )
        task = replace(task, specialists=specialists)

        def combine_rows(method: Method) -> MethodResult:
            combined = split.combine(method, task.levels)
            quantiles = combined.forecast.quantiles
            scored_indices = split.future_rows[observed_indices]
            result = summarize_combination(
                combined.tuned_method, split.panel, combined.blend, combined.timeline, scored_indices
            )
            return replace(result, quantiles=None if quantiles is None else quantiles[:, observed_indices])

        return evaluate(
            task,
            self.methods,
            combine=combine_rows,
            against=self.config.against,
            jobs=self.jobs,
            progress=self.progress,
        )
