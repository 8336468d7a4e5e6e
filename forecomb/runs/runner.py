"""`run`: backtest each group of a config, combine with every method, and score the test period."""

from pathlib import Path

from forecomb.errors import InputError
from forecomb.runs.competition import get_period_name
from forecomb.runs.config import find_config, load_config
from forecomb.runs.directory import OTHER_DIRECTORY_HINT, read_manifest, reserve_directory
from forecomb.runs.experiment import Experiment
from forecomb.runs.record import Run
from forecomb.runs.writing import list_output_files, write_run


def run(
    config: str | Path,
    *,
    groups: list[str] | None = None,
    validation: bool = False,
    data_dir: str | Path = "data",
    out: str | Path | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    against: str | None = None,
    figure_format: str | None = None,
    progress: bool = True,
) -> Run:
    """Run an experiment, and write its scores, forecasts, weights and report to a directory.

    Parameters
    ----------
    config : str or path
        A TOML file, or the name of a built-in config such as "quickstart".
    groups : list of str
        The groups to run; by default the config's.
    validation : bool
        Score the last horizon of the training data, and never use the test period.
    data_dir : str or path
        The directory for downloads and the loss store, from which a second run resumes.
    out : str or path
        The run directory; by default runs/NAME, or runs/NAME-validation.
    jobs : int
        The number of worker processes; by default one per core.
    scheduler : str
        The address of a Dask scheduler to backtest on.
    against : str
        The method or model that gaps and tests refer to; by default the config's, or else the best.
    figure_format : str
        "png", "svg" or "pdf", for the files under figures/; by default the config's, or else "png".
    progress : bool
        Whether to show progress on stderr.

    Returns
    -------
    Run
        Its `repr` is the leaderboards. It has `scores`, `forecasts`, `quantiles`, `weights` and `ranking`.

    Examples
    --------
    >>> import forecomb
    >>> run = forecomb.run("quickstart", groups=["Yearly"], validation=True)  # doctest: +SKIP
    >>> run.scores[["method", "owa"]].head(3)  # doctest: +SKIP
    """
    config_path = find_config(config)
    settings = load_config(config_path, against=against, figure_format=figure_format)
    experiment = Experiment(
        settings,
        Path(data_dir).expanduser(),
        validation=validation,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
    )
    loaders = experiment.make_loaders([groups] if isinstance(groups, str) else groups)
    name = config_path.stem
    directory = _get_default_directory(name, validation) if out is None else Path(out).expanduser()
    pool_files = [file for pool in settings.pools or () for file in (pool.file, pool.actuals, pool.rivals)]
    inputs: list[str | Path] = [config_path, *filter(None, [settings.file, *pool_files])]
    with reserve_directory(
        directory, list_output_files(settings, loaders, validation=validation), inputs=inputs
    ):
        results, skipped = [], {}
        for group_name, load_group in loaders.items():
            try:
                loaded = load_group()
            except InputError as error:
                if len(loaders) == 1:
                    raise
                skipped[group_name] = str(error)
                experiment.print_progress(f"Skipping {group_name}: {error}")
            else:
                results.append(experiment.run_group(loaded))
        if not results:
            first_reason = next(iter(skipped.values()))
            raise InputError(f"None of the groups {', '.join(skipped)} could be loaded. {first_reason}")
        return write_run(directory, name, settings, results, skipped=skipped, validation=validation)


def _get_default_directory(name: str, validation: bool) -> Path:
    """Return runs/NAME or runs/NAME-validation, unless it contains a run on the other period."""
    directory = Path("runs", f"{name}-validation" if validation else name)
    try:
        previous_validation = read_manifest(directory).get("validation", validation)
    except InputError:
        return directory
    if previous_validation != validation:
        period = get_period_name(previous_validation)
        raise InputError(f"{directory} contains a run on the {period}. {OTHER_DIRECTORY_HINT}")
    return directory
