"""Limits on the size of a panel, which has a cell for every level, model and row."""

from forecomb.errors import InputError
from forecomb.tables.options import format_option

MAX_CELLS = 2_000_000_000
MAX_SPARSE_CELLS = 50_000_000
MAX_CELLS_PER_VALUE = 20
"""A panel above `MAX_SPARSE_CELLS` may have this many cells for each one that the table lists."""


def check_cell_count(level_count: int, model_count: int, row_count: int, value_count: int) -> None:
    """Raise `InputError` if a panel of this shape, with `value_count` filled cells, is too large."""
    cell_count = level_count * model_count * row_count
    shape = (
        f"{level_count:,} level(s), {model_count:,} models and {row_count:,} rows make {cell_count:,} cells"
    )
    if cell_count > MAX_CELLS:
        raise InputError(f"{shape}, above the limit of {MAX_CELLS:,}.")
    if cell_count > max(MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE * value_count):
        raise InputError(
            f"{shape}, of which the table fills {value_count:,}. That is above the limit of "
            f"{MAX_SPARSE_CELLS:,} cells for a sparse table. Give a model the same name in every series, "
            f"select fewer {format_option('models')}, or split the table."
        )
