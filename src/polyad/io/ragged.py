"""Alignment of samples that differ along one mode, as chromatographic runs do in time."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from polyad.algebra import Array, compute_grid_indices
from polyad.errors import InputError
from polyad.io.stored import Axis, StoredArray, build_dims_and_coords
from polyad.models.labeled import LabelledTensor
from polyad.models.layout import Layout

# Limit on a grid's length, or a sample's offset, relative to the longest sample. It bounds padding.
MAX_GRID_LENGTH_RATIO = 3
# Limit on the ratio of a sample's step to the median step, or its inverse. A sum of squares over
# the rows grows with the sampling rate, so the rates must agree.
MAX_STEP_RATIO = 1.05
# A sample must fill more than this fraction of its range in the union of all labels. Timestamps
# that each run generated independently interleave, and fill far less.
MIN_GRID_OCCUPANCY = 0.9


class _CommonGrid(NamedTuple):
    """An alignment of samples along the ragged mode.

    Attributes:
        labels: The coordinates of the grid points, or None.
        row_indices: For each sample, the increasing grid index of each of its rows.
        description: The method of alignment, for the summary.
    """

    labels: Any
    row_indices: list[Array]
    description: str


def pad_to_common_grid(samples: list[StoredArray], ragged: int | str) -> Iterator[StoredArray]:
    """Yield each sample aligned on a common grid along one mode, with NaN where it has no row.

    Args:
        samples: The arrays to be stacked, with distinct names.
        ragged: The name or number of the mode in the stack, whose mode 0 indexes the samples.
    """
    axes_by_sample = [sample.axes() or [Axis() for _ in sample.shape] for sample in samples]
    stack_shape = (len(samples), *samples[0].shape)
    dims, _ = build_dims_and_coords([Axis("sample"), *axes_by_sample[0]], stack_shape)
    mode = Layout(stack_shape, dims).resolve_mode(ragged)
    if mode == 0:
        raise InputError(
            f"ragged must name a mode within each sample, but {ragged!r} is the sample mode."
        )
    if len(set(map(len, axes_by_sample))) > 1:  # Stacking reports samples of different orders.
        yield from samples
        return

    axis = mode - 1
    labels_by_name: dict[str, Any] = {
        sample.name: axes[axis].values for sample, axes in zip(samples, axes_by_sample, strict=True)
    }
    grid = _build_common_grid(labels_by_name, [sample.shape[axis] for sample in samples])
    grid_size = 1 + max(indices[-1] for indices in grid.row_indices)
    needs_padding = any(len(indices) < grid_size for indices in grid.row_indices)
    note = f"the samples differ along {dims[mode]}, and are lined up {grid.description}"
    for sample, axes, indices in zip(samples, axes_by_sample, grid.row_indices, strict=True):
        values = np.asarray(LabelledTensor(sample.read(), (), is_incomplete=sample.is_incomplete))
        if needs_padding:
            values = _pad_along_axis(values, axis, indices, grid_size)
        axes[axis] = Axis(axes[axis].name, grid.labels)
        aligned = StoredArray.of(sample.name, values, axes, sample.reading)
        if needs_padding or not np.array_equal(labels_by_name[sample.name], grid.labels):
            aligned = aligned.with_note("ragged", note)
        yield aligned


def _pad_along_axis(values: Array, axis: int, indices: Array, size: int) -> Array:
    """Return a float array of length `size` along `axis`: `values` at `indices`, NaN elsewhere."""
    shape = (*values.shape[:axis], size, *values.shape[axis + 1 :])
    padded = np.full(shape, np.nan, np.result_type(values, np.float32))
    padded.swapaxes(0, axis)[indices] = values.swapaxes(0, axis)
    return padded


def _build_common_grid(labels_by_name: Mapping[str, Any], row_counts: list[int]) -> _CommonGrid:
    """Choose the grid on which to align samples, from their labels along the ragged mode.

    In order of preference, the grid is the longest sample's labels if all others are prefixes of
    them; the union of numeric labels if each sample nearly fills its range of it; or a uniform grid
    for other numbers and for dates. Samples with text labels or none are aligned by position.

    Args:
        labels_by_name: The labels of each sample, or None, by the sample's name.
        row_counts: The length of each sample along the ragged mode.
    """
    positions = [np.arange(row_count) for row_count in row_counts]
    all_labels = list(labels_by_name.values())
    if any(labels is None for labels in all_labels):
        return _CommonGrid(None, positions, "by position")
    longest = max(all_labels, key=len)
    if all(np.array_equal(labels, longest[: len(labels)]) for labels in all_labels):
        return _CommonGrid(longest, positions, "by their labels")

    dtype_kinds = {labels.dtype.kind for labels in all_labels}
    if dtype_kinds == {"M"}:
        elapsed_seconds = {
            name: (times - times[0]) / np.timedelta64(1, "s")
            for name, times in labels_by_name.items()
        }
        return _build_uniform_grid(elapsed_seconds)
    if not dtype_kinds <= set("iuf"):
        return _CommonGrid(None, positions, "by position, and numbered from 0")

    sign = 1.0 if longest[0] < longest[-1] else -1.0  # Makes descending labels ascend.
    union = np.unique(np.concatenate(all_labels) * sign)
    row_indices = [np.searchsorted(union, labels * sign) for labels in all_labels]
    is_shared_grid = all(
        np.diff(indices).min(initial=1) > 0 and len(indices) > MIN_GRID_OCCUPANCY * np.ptp(indices)
        for indices in row_indices
    )
    if is_shared_grid and len(union) <= MAX_GRID_LENGTH_RATIO * len(longest):
        return _CommonGrid(sign * union, row_indices, "by their labels")
    return _build_uniform_grid(labels_by_name)


def _build_uniform_grid(times_by_name: Mapping[str, Array]) -> _CommonGrid:
    """Assign each sample's rows to the nearest points of an evenly spaced grid.

    The spacing is the median of the samples' steps, and a skipped scan leaves its grid point empty.
    If the samples start too far apart, each is measured from its own start. The labels of the grid
    are the least-squares line through all pairs (grid index, time).

    Args:
        times_by_name: The numeric labels of each sample's rows, by the sample's name.

    Raises:
        InputError: If a sample's labels are not monotonic, its step differs from the median by
            `MAX_STEP_RATIO` or more, or its gaps make it too long.
    """
    steps = {}
    local_indices = []  # For each sample, grid indices counted from its first row.
    for name, times in times_by_name.items():
        increments = np.diff(times.astype(float))
        steps[name] = _estimate_step(increments, name)
        local_indices.append(compute_grid_indices(increments, steps[name]))
    row_counts = [len(indices) for indices in local_indices]
    median_step = np.median(list(steps.values()))
    max_index = MAX_GRID_LENGTH_RATIO * max(row_counts)
    for (name, step), indices in zip(steps.items(), local_indices, strict=True):
        if not 1 / MAX_STEP_RATIO < step / median_step < MAX_STEP_RATIO or indices[-1] > max_index:
            raise InputError(
                f"{name} is not sampled as evenly or as often as the other samples: its step is "
                f"{step:.4g}, and the median step is {median_step:.4g}. Interpolate the samples to "
                "a common step."
            )

    all_times = np.concatenate(list(times_by_name.values()), dtype=float)
    start_times = np.array([times[0] for times in times_by_name.values()], float)
    start_indices = start_times / median_step
    offsets = np.rint(start_indices - start_indices.min())
    description = "on the nearest even steps"
    if offsets.max() > max_index:
        all_times -= start_times.repeat(row_counts)
        offsets = np.zeros_like(offsets)
        description = "by the steps since each began"
    row_indices = [
        (offset + indices).astype(int)
        for offset, indices in zip(offsets, local_indices, strict=True)
    ]
    index_to_time = np.polynomial.Polynomial.fit(np.concatenate(row_indices), all_times, deg=1)
    labels = index_to_time(np.arange(1 + max(indices[-1] for indices in row_indices)))
    decimals = 3 - int(np.log10(abs(median_step)))  # Resolves about a thousandth of a step.
    return _CommonGrid(labels.round(decimals), row_indices, description)


def _estimate_step(increments: Array, sample_name: str) -> Any:
    """Return a sample's signed sampling step, from the differences of its consecutive labels.

    It is the mean of the `increments` below 1.5 times their upper quartile in magnitude, which
    excludes the gaps of skipped scans.

    Raises:
        InputError: If there are no increments, or they are not all positive or all negative.
    """
    if not increments.size or not ((increments > 0).all() or (increments < 0).all()):
        raise InputError(
            f"The labels of {sample_name} along the ragged mode are not in order: expected two or "
            "more that strictly increase or strictly decrease."
        )
    magnitudes = abs(increments)
    return increments[magnitudes < 1.5 * np.quantile(magnitudes, 0.75)].mean()
