"""Partitioning of larger-than-memory tables by series, into buckets that each fit in memory."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as arrow_dataset

from forecomb.arrays import Ints, split_into_batches
from forecomb.errors import InputError
from forecomb.tables.columns.labels import join_labels, read_labels
from forecomb.tables.columns.names import normalize_column_name
from forecomb.tables.files.parquet import (
    decode_dictionary,
    is_parquet,
    open_parquet_dataset,
    translate_parquet_errors,
)
from forecomb.tables.files.reading import convert_arrow_to_pandas, read_arrow_backed_table
from forecomb.tables.options import TableOptions

_SCAN_CELLS = 2_000_000
"""The number of cells in a scanned batch."""
_READ_BUFFER_BYTES = 1 << 20
_CELLS_PER_PENDING_COUNT = 50
"""Per-batch counts are merged when their number exceeds the bucket's cell count divided by this."""


class TableScanner:
    """Reads a table in batches. Only Parquet is streamed; any other format is loaded into memory."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path = path
        with translate_parquet_errors(path):
            if is_parquet(path):
                self.dataset = open_parquet_dataset(path)
            else:
                table = pa.Table.from_pandas(read_arrow_backed_table(path, options), preserve_index=False)
                self.dataset = arrow_dataset.dataset(table)
            self.column_count = len(self.dataset.schema)
            self.cell_count = self.dataset.count_rows() * self.column_count

    def read_batches(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield the nonempty batches, restricted to `columns` if given."""
        # Arrow's default readahead would buffer much of the dataset.
        scan_options = {
            "batch_size": max(_SCAN_CELLS // self.column_count, 1),
            "batch_readahead": 1,
            "fragment_scan_options": arrow_dataset.ParquetFragmentScanOptions(
                pre_buffer=False, use_buffered_stream=True, buffer_size=_READ_BUFFER_BYTES
            ),
        }
        with translate_parquet_errors(self.path):
            for fragment in self.dataset.get_fragments():
                row_groups = fragment.split_by_row_group() if is_parquet(self.path) else [fragment]
                for row_group in row_groups:
                    for batch in row_group.to_batches(self.dataset.schema, columns, **scan_options):
                        batch.validate(full=True)
                        if batch.num_rows:
                            # Without decoding, each slice of the batch would store the full dictionary.
                            schema = pa.schema(map(decode_dictionary, batch.schema))
                            yield pa.Table.from_batches([batch]).cast(schema)

    def read_first_batch(self) -> pa.Table:
        """Return the first nonempty batch."""
        for batch in self.read_batches():
            return batch
        raise InputError(f"{self.path} has no rows.")

    def find_id_columns(self, options: TableOptions) -> list[str]:
        """Return this table's names for the id columns in `options`, or [] if any of them is missing."""
        stored_names = self.dataset.schema.names
        by_normalized_name = {normalize_column_name(name): name for name in stored_names}
        matches = [
            name if name in stored_names else by_normalized_name.get(normalize_column_name(name), "")
            for name in options.id_cols
        ]
        return matches if all(matches) else []


class BucketStore:
    """Stores the rows of several tables in one file, with all rows of a series in the same bucket.

    Series are assigned to buckets in order of first appearance.
    """

    def __init__(
        self, tables: dict[str, TableScanner], options: TableOptions, bucket_cells: int, file: IO[bytes]
    ) -> None:
        ids, cell_counts = _count_cells_by_series(tables.values(), options, bucket_cells)
        series_counts = [stop - start for start, stop in split_into_batches(cell_counts, bucket_cells)]
        self.bucket_count = len(series_counts)
        self._file = file
        # For each table name and bucket, the (offset, size) of its Arrow streams in the file.
        self._byte_ranges: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
        bucket_by_series = np.repeat(np.arange(self.bucket_count), series_counts)
        for table_name, table in tables.items():
            for batch in table.read_batches():
                batch_ids, codes = _factorize_ids(batch, table.find_id_columns(options))
                self._write_batch(table_name, batch, bucket_by_series[ids.get_indexer(batch_ids)][codes])

    def read_bucket(self, table_name: str, bucket: int) -> pa.Table | None:
        """Return the rows of `table_name` in `bucket`, or None if there are none."""
        chunks = []
        for offset, size in self._byte_ranges[table_name, bucket]:
            self._file.seek(offset)
            chunks.append(pa.ipc.open_stream(self._file.read(size)).read_all())
        return pa.concat_tables(chunks) if chunks else None

    def _write_batch(self, table_name: str, batch: pa.Table, bucket_by_row: Ints) -> None:
        for bucket, row_indices in pd.Series(bucket_by_row).groupby(bucket_by_row).indices.items():
            offset = self._file.tell()
            with pa.ipc.new_stream(self._file, batch.schema) as stream:
                stream.write_table(batch.take(row_indices))
            self._byte_ranges[table_name, bucket].append((offset, self._file.tell() - offset))


@contextmanager
def partition_into_buckets(
    tables: dict[str, TableScanner], options: TableOptions, bucket_cells: int
) -> Iterator[BucketStore]:
    """Partition `tables` into buckets of about `bucket_cells` cells, in an anonymous temporary file."""
    try:
        with tempfile.TemporaryFile() as file:
            yield BucketStore(tables, options, bucket_cells, file)
    except OSError as error:
        raise InputError(
            f"Streaming requires disk space for a copy of the data in {tempfile.gettempdir()}: "
            f"{error.strerror or error}. Set TMPDIR to another directory."
        ) from error


def _count_cells_by_series(
    tables: Iterable[TableScanner], options: TableOptions, bucket_cells: int
) -> tuple[pd.Index, Ints]:
    """Return the ids (n_series,) in order of first appearance, and the number of cells of each."""
    counts: list[pd.Series] = []
    for table in tables:
        id_columns = table.find_id_columns(options)
        for batch in table.read_batches(id_columns):
            ids, codes = _factorize_ids(batch, id_columns)
            order = pd.unique(codes)
            counts.append(pd.Series(table.column_count * np.bincount(codes)[order], ids[order]))
            # If the table is sorted by date, every batch repeats the same ids. Merging bounds the memory.
            if sum(map(len, counts[1:])) > max(len(counts[0]), bucket_cells // _CELLS_PER_PENDING_COUNT):
                counts = [_merge_counts(counts)]
    totals = _merge_counts(counts)
    return totals.index, totals.to_numpy()


def _merge_counts(counts: list[pd.Series]) -> pd.Series:
    return pd.concat(counts).groupby(level=0, sort=False).sum()


def _factorize_ids(batch: pa.Table, id_columns: list[str]) -> tuple[np.ndarray, Ints]:
    """Return the distinct ids without leading zeros, and each row's index into them.

    "007" and "7" therefore share a bucket, where the reader detects the inconsistency.
    """
    frame = convert_arrow_to_pandas(batch.select(id_columns).replace_schema_metadata())
    ids, series_index = join_labels([read_labels(column) for _, column in frame.items()])
    codes, stripped_ids = pd.factorize(pc.utf8_ltrim(pa.array(ids), "0").to_numpy(zero_copy_only=False))
    return stripped_ids, codes[series_index]
