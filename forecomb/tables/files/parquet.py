"""Access to a Parquet file, or a directory of Parquet files, as one Arrow dataset."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from forecomb.errors import InputError

PARQUET_SUFFIXES = (".parquet", ".pq")

_IGNORED_PREFIXES = (".", "_", "~")
"""The prefixes of hidden files, of metadata such as _SUCCESS, and of a spreadsheet program's lock files."""


def is_parquet(path: Path) -> bool:
    """Return whether `path` is read as Parquet, which every directory is."""
    return path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES


def list_visible_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the files with one of `suffixes` under `directory`, recursively and sorted, except hidden ones."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(name.startswith(_IGNORED_PREFIXES) for name in path.relative_to(directory).parts)
    )


@contextmanager
def translate_parquet_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions from reading Parquet to an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, pa.ArrowException, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def open_parquet_dataset(path: Path) -> Any:
    """Return a `pyarrow.dataset.Dataset` with the unified schema of all files and Hive partition keys."""
    import pyarrow.dataset as arrow_dataset

    files = list_visible_files(path, PARQUET_SUFFIXES) if path.is_dir() else [path]
    if not files:
        raise InputError(f"The directory {path} contains no Parquet file.")
    sources = list(map(str, files))
    schemas = [fragment.physical_schema for fragment in arrow_dataset.dataset(sources).get_fragments()]
    schemas = _decode_mixed_dictionaries(schemas)

    # Partition values, as in the directory name unique_id=007, are read as strings to keep leading zeros.
    directory_names = files[0].relative_to(path).parts[:-1]
    partition_types = {name.split("=")[0]: pa.string() for name in directory_names if "=" in name}
    added_fields = [field for field in pa.schema(partition_types) if field.name not in schemas[0].names]
    schema = pa.unify_schemas([*schemas, pa.schema(added_fields)], promote_options="permissive")
    if not added_fields:
        return arrow_dataset.dataset(sources, schema)
    partitioning = arrow_dataset.partitioning(pa.schema(partition_types), flavor="hive")
    return arrow_dataset.dataset(sources, schema, partitioning=partitioning, partition_base_dir=str(path))


def decode_dictionary(field: pa.Field) -> pa.Field:
    """Return `field` with the value type of its dictionary, if it is dictionary-encoded."""
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def _decode_mixed_dictionaries(schemas: list[pa.Schema]) -> list[pa.Schema]:
    """Decode the dictionary columns whose type differs between files, which Arrow may fail to unify."""
    distinct_types = {(field.name, field.type) for schema in schemas for field in schema}
    type_counts = Counter(name for name, _ in distinct_types)
    return [
        pa.schema(
            [decode_dictionary(field) if type_counts[field.name] > 1 else field for field in schema],
            schema.metadata,
        )
        for schema in schemas
    ]
