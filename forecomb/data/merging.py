"""Align and concatenate panels that were read separately."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints, compute_offsets, concatenate_ranges
from forecomb.data.forecast_types import ComponentForecasts, ForecastType
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.errors import InputError


def find_id_indices(ids: NDArray, reference_ids: NDArray) -> Ints:
    """Return the index of each of `ids` in `reference_ids`, or -1."""
    if len(ids) == len(reference_ids) and (ids is reference_ids or (ids == reference_ids).all()):
        return np.arange(len(ids))
    return pd.Index(reference_ids, dtype=object).get_indexer(pd.Index(ids, dtype=object)).astype(np.int64)


def normalize_spelling(texts: NDArray) -> pa.Array:
    """Remove the differences in case, character width and trailing full stops from `texts`."""
    normalized = pc.utf8_lower(pc.utf8_normalize(pa.array(texts, pa.string()), "NFKC"))
    return pc.replace_substring(pc.utf8_rtrim(normalized, "."), "./", "/")


def check_ids_match(ids: NDArray, reference_ids: NDArray) -> None:
    """Raise `InputError` if one of `ids` is another spelling of a reference id that `ids` lacks."""
    new_ids = ids[find_id_indices(ids, reference_ids) < 0]
    if not len(new_ids):
        return
    is_unmatched = find_id_indices(reference_ids, ids) < 0
    if not is_unmatched.any():
        return
    new_keys, reference_keys = _normalize_ids(new_ids), _normalize_ids(reference_ids)
    # Reference ids that differ only in spelling show that the spelling is significant.
    if reference_keys.has_duplicates:
        new_keys, reference_keys = (
            _normalize_ids(texts, keeps_case=True) for texts in (new_ids, reference_ids)
        )
    if (is_ambiguous := new_keys.isin(reference_keys[is_unmatched])).any():
        index = is_ambiguous.argmax()
        new_id, reference_id = (
            new_ids[index],
            reference_ids[is_unmatched & (reference_keys == new_keys[index])][0],
        )
        cause = (
            "Leading zeros seem to be lost"
            if new_id.count("0") != reference_id.count("0")
            else "They seem to be one series"
        )
        raise InputError(
            f"One table has the id {new_id!r} and another {reference_id!r}. "
            f"{cause}: write the ids in the same way, as text."
        )


def _normalize_ids(ids: NDArray, *, keeps_case: bool = False) -> pd.Index:
    """Remove the leading zeros, a trailing '.0' and the white space from each component of `ids`."""
    texts = pa.array(ids, pa.string()) if keeps_case else normalize_spelling(ids)
    for pattern, replacement in ((r"\s+", ""), (r"(^|/)0+(\d)", r"\1\2"), (r"(\d)\.0($|/)", r"\1\2")):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pd.Index(texts.to_pandas())


def build_actuals_panel(ids: NDArray, offsets: Ints, ds: Ints, y: Floats, dated: bool) -> Panel:
    """Return a panel with actuals and without models."""
    return Panel(ids, (), offsets, ds, ds - 1, np.ones_like(ds), y, np.zeros((0, len(y))), dated)


def align_panel(panel: Panel, reference: Panel) -> tuple[Panel, Ints | None]:
    """Return `panel` with the series of `reference` followed by its own, and the models of both.

    The second result is the source row of each row, or None if the order of the rows is unchanged.
    """
    panel = reindex_models(panel, tuple(sorted({*reference.models, *panel.models})))
    new_indices = find_id_indices(panel.ids, reference.ids)
    new_series = np.flatnonzero(new_indices < 0)
    new_indices[new_series] = reference.n_series + np.arange(len(new_series))
    ids = np.concatenate([reference.ids, panel.ids[new_series]]) if len(new_series) else reference.ids
    groups, importance = reference.groups, reference.importance
    if groups is not None:
        no_groups = np.full(len(new_series), None)
        groups = np.append(groups, no_groups if panel.groups is None else panel.groups[new_series])
    if importance is not None:
        mean_importance = np.full(len(new_series), importance.sum() / max(len(importance), 1))
        importance = np.append(
            importance, mean_importance if panel.importance is None else panel.importance[new_series]
        )
    lengths = np.zeros(len(ids), np.int64)
    lengths[new_indices] = panel.lengths
    result = replace(
        panel,
        ids=ids,
        groups=groups,
        importance=importance,
        series=reindex_series(reference.series, ids),
        vintages=reference.vintages,
    )
    if (np.diff(new_indices) > 0).all():
        return replace(result, offsets=compute_offsets(lengths)), None
    series_order = np.argsort(new_indices)
    source_rows = concatenate_ranges(panel.offsets[series_order], panel.lengths[series_order])
    return result.with_rows(source_rows, compute_offsets(lengths)), source_rows


def reindex_models(panel: Panel, models: tuple[str, ...]) -> Panel:
    """Return `panel` with exactly these `models`, and NaN for those that it lacks."""
    if models == panel.models:
        return panel
    forecasts = _reindex_axis(panel.forecasts, panel.models, models, axis=0)
    quantiles, components = (
        None if values is None else _reindex_axis(values, panel.models, models, axis=1)
        for values in (panel.quantiles, panel.components)
    )
    return replace(panel, models=models, forecasts=forecasts, quantiles=quantiles, components=components)


def reindex_levels(panel: Panel, levels: tuple[float, ...]) -> Panel:
    """Return `panel` with exactly these `levels`, and NaN for those that it lacks."""
    if not levels:
        return panel.points() if panel.components is None else replace(panel, levels=(), quantiles=None)
    if levels == panel.levels:
        return panel
    quantiles = panel.forecasts[None] if panel.quantiles is None else panel.quantiles
    return replace(panel, levels=levels, quantiles=_reindex_axis(quantiles, panel.levels, levels, axis=0))


def align_components(panels: list[Panel]) -> list[Panel]:
    """Give `panels` one forecast type with the component labels of all, if any of them has components.

    The labels keep the order of their first occurrence. A component that a panel lacks is NaN.
    """
    types = [panel.forecast_type for panel in panels if isinstance(panel.forecast_type, ComponentForecasts)]
    if not types:
        return panels
    labels = tuple(dict.fromkeys(label for forecast_type in types for label in forecast_type.labels))
    forecast_type = replace(types[0], labels=labels)

    def align(panel: Panel) -> Panel:
        components = panel.components
        if components is None:
            components = np.full((len(labels), *panel.forecasts.shape), np.nan)
        elif panel.component_labels != labels:
            components = _reindex_axis(components, panel.component_labels, labels, axis=0)
        return replace(panel, forecast_type=forecast_type, components=components)

    return [align(panel) for panel in panels]


def reindex_series(series: Series | None, ids: NDArray) -> Series | None:
    """Return the raw series of `ids` in their order, with an empty series for an unknown id."""
    if series is None or series.ids is ids:
        return series
    indices = find_id_indices(ids, series.ids)
    return replace(
        series.select_prefixes(np.maximum(indices, 0), np.where(indices < 0, 0, series.lengths[indices])),
        ids=ids,
    )


def concatenate_panels(panels: list[Panel], *, in_order: bool = True) -> Panel:
    """Return the rows of all `panels`, each of which is aligned to the one before.

    `in_order` says that each series' later periods are in later panels; otherwise the rows are sorted. The
    forecast type is the one with components, if there is one, and otherwise that of most rows.
    """
    if len(panels) == 1:
        return panels[0]
    panels = align_components(panels)
    row_counts = Counter[ForecastType]()
    for panel in panels:
        row_counts[panel.forecast_type] += panel.n_rows
    levels = tuple(sorted({level for panel in panels for level in panel.levels}))
    panels = [reindex_levels(reindex_models(panel, panels[-1].models), levels) for panel in panels]
    names = ["ds", "cutoff", "step", "y", "forecasts", *(["quantiles"] if levels else [])]
    if panels[0].components is not None:
        names.append("components")
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(panel, name) for panel in panels], -1) for name in names
    }
    if any(panel.issue_date is not None for panel in panels):
        arrays["issue_date"] = np.concatenate([panel.issue_dates for panel in panels])
    if column_count := max(0 if panel.context is None else len(panel.context) for panel in panels):
        arrays["context"] = np.hstack([get_context_or_nan(panel, column_count) for panel in panels])
    series_index = np.concatenate([panel.owner for panel in panels])
    offsets = compute_offsets(np.bincount(series_index, minlength=panels[-1].n_series))
    result = replace(panels[-1], **arrays, offsets=offsets, forecast_type=row_counts.most_common(1)[0][0])
    if in_order and (series_index[1:] >= series_index[:-1]).all():
        return result
    order = np.lexsort([series_index] if in_order else [arrays["cutoff"], arrays["ds"], series_index])
    return result.with_rows(order, offsets)


def get_context_or_nan(panel: Panel, column_count: int) -> Floats:
    """Return the context (column_count, n_rows) of `panel`, which is NaN if it has none."""
    return np.full((column_count, panel.n_rows), np.nan) if panel.context is None else panel.context


def _reindex_axis(values: Floats, labels: tuple, new_labels: tuple, axis: int) -> Floats:
    source_indices = pd.Index(labels).get_indexer(new_labels)
    result = np.full((*values.shape[:axis], len(new_labels), *values.shape[axis + 1 :]), np.nan)
    for index in np.flatnonzero(source_indices >= 0):
        result.swapaxes(0, axis)[index] = values.swapaxes(0, axis)[source_indices[index]]
    return result
