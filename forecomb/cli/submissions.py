"""The commands for files in the M4 competition's submission format."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from forecomb.cli.options import (
    FORMAT_OPTIONS,
    METHOD_OPTIONS,
    OutputOption,
    add_options,
    parse_options,
    split_list,
)

FilesArgument = Annotated[list[Path], Argument(help="Forecasts of M4 series, with the columns id, F1, F2, …")]
GroupsOption = Annotated[
    str | None, Option(help="The groups to include, as Yearly,Quarterly. Default: all in the files.")
]
DataDirOption = Annotated[Path, Option(help="The directory for downloads.")]

_FORMAT_OPTIONS = {name: option for name, option in FORMAT_OPTIONS.items() if name != "dayfirst"}
_METHOD_OPTIONS = {name: option for name, option in METHOD_OPTIONS.items() if name != "season_length"}


@add_options(_FORMAT_OPTIONS)
def score_submissions(
    files: FilesArgument,
    groups: GroupsOption = None,
    validation: Annotated[
        bool, Option("--validation", help="The files forecast the last horizon of the training data.")
    ] = False,
    data_dir: DataDirOption = Path("data"),
    output: Annotated[Path | None, Option("--output", "-o", help="The output file for the scores.")] = None,
    **options: Any,
) -> None:
    """Score M4 submission files and compare them with the published entries."""
    import pandas as pd

    from forecomb.report.text import format_leaderboards, replace_control_characters
    from forecomb.runs.m4 import submissions
    from forecomb.tables.files.writing import check_outputs, write_table
    from forecomb.tables.options import TableOptions

    check_outputs([output], [*files, data_dir / "m4"])
    sections, skipped = submissions.score_submissions(
        submissions.read_submissions(files, TableOptions(**parse_options(options))),
        groups=None if groups is None else split_list(groups),
        validation=validation,
        data_dir=data_dir,
    )
    if output is not None:
        write_table(pd.concat([section.leaderboard for section in sections]), output)
    print(format_leaderboards((section.metadata, section.leaderboard) for section in sections))
    for group, reason in skipped.items():
        print(replace_control_characters(f"{group} was not scored: {reason}"))


@add_options(_METHOD_OPTIONS, _FORMAT_OPTIONS)
def combine_submissions(
    files: FilesArgument,
    output: OutputOption = None,
    history: Annotated[
        list[Path] | None, Option(help="Forecasts of the validation period. Repeat for each file, in order.")
    ] = None,
    method: Annotated[
        str | None, Option(help="The combination method. Default: auto with --history, otherwise median.")
    ] = None,
    groups: GroupsOption = None,
    data_dir: DataDirOption = Path("data"),
    **options: Any,
) -> None:
    """Combine M4 submission files into one."""
    from forecomb.api.options import split_options
    from forecomb.methods.registry import make_method
    from forecomb.runs.m4 import submissions
    from forecomb.runs.m4.submission_files import read_submission
    from forecomb.tables.files.writing import check_outputs, write_table

    check_outputs([output], [*files, *(history or ()), data_dir / "m4"])
    table_options, method_options = split_options(parse_options(options))
    combination_method = make_method(method or ("auto" if history else "median"), method_options)
    combined = submissions.combine_submissions(
        submissions.read_submissions(files, table_options),
        combination_method,
        history=[read_submission(path, table_options) for path in history or ()],
        groups=None if groups is None else split_list(groups),
        data_dir=data_dir,
    )
    write_table(combined.reset_index(), output)


def export_submission(
    directory: Annotated[Path, Argument(help="The output directory of a run.")],
    method: Annotated[str, Option(help="The method or model whose forecasts to export.")],
    output: OutputOption = None,
) -> None:
    """Export one method's forecasts from a run in the M4 submission format."""
    from forecomb.runs.directory import MANIFEST_FILE
    from forecomb.runs.m4.submission_files import pivot_to_submission
    from forecomb.runs.record import open_run
    from forecomb.tables.files.writing import check_outputs, write_table

    run = open_run(directory)
    check_outputs([output], [directory / name for name in (MANIFEST_FILE, *run.manifest["files"])])
    write_table(pivot_to_submission(run.forecasts_of(method)).reset_index(), output)


COMMANDS = (score_submissions, combine_submissions, export_submission)
