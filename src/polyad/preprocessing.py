"""Centring and scaling that keep a multilinear model multilinear (Bro and Smilde 2003)."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from polyad.algebra import Array
from polyad.errors import InputError
from polyad.fitting.multilinear import MultilinearFit
from polyad.models.common import get_result_dtype
from polyad.models.labeled import attach_provenance, wrap_with_labels
from polyad.models.layout import Layout, has_same_coordinates, require_matching_layout
from polyad.problems.entry_weights import compute_observed_mask
from polyad.summary import Summary, SummaryMixin, format_shape
from polyad.tensors.inputs import TensorInput, as_tensor_input

FitT = TypeVar("FitT", bound=MultilinearFit[Any])

# The keys of `Layout.reading` that record the centred and the scaled mode, and the suffix that
# `unscale` adds to the latter's value. All three are stored in files, so they must not change.
CENTERING_KEY = "centred across"
SCALING_KEY = "scaled within"
UNSCALED_SUFFIX = ", and undone on the fit"

# A slice whose centred RMS is at most this fraction of its largest magnitude is constant to within
# rounding, and is not scaled.
MIN_RELATIVE_RMS = 1e-14


@dataclass(frozen=True, eq=False, repr=False)
class Preprocessing(SummaryMixin):
    """The means and scales that `preprocess` estimated: Z = (X − means) / scales.

    Attributes:
        layout: The shape and labels of the data that they were estimated from.
        center_across: The mode that the means were taken across, or None.
        scale_within: The mode whose slices were scaled, or None.
        means: An array that broadcasts to the data. It is NaN where an entire fibre was missing,
            so new data is missing there too.
        scales: An array that broadcasts to the data. It is 1 for a slice that does not vary.
    """

    layout: Layout
    center_across: int | None
    scale_within: int | None
    means: Array
    scales: Array
    # The scales of the last batch that had as many samples as the original data, but other scales.
    # Without labels, such a batch cannot be distinguished from the original.
    _ambiguous_scales: list[Array] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, fit: MultilinearFit[Any]) -> "Preprocessing | None":
        """Rebuild the preprocessing of a fit's data, or return None if the fit records none.

        Raises:
            InputError: If the data was centred, but the fit does not store the means.
        """
        layout = fit.layout
        ones = np.ones((1,) * len(fit.shape))
        modes_by_name = {layout.format_mode_name(mode): mode for mode in range(ones.ndim)}
        centered_mode = modes_by_name.get(layout.reading.get(CENTERING_KEY, ""))
        scaled_mode = modes_by_name.get(layout.reading.get(SCALING_KEY, ""))
        if centered_mode is not None and fit.means is None:
            raise InputError(
                "The fit is of centred data, but does not store the means. Centre new samples with "
                "the Preprocessing that preprocess returned, and call fit.transform."
            )
        if centered_mode is None and scaled_mode is None:
            return None
        scales = ones
        if scaled_mode is not None:
            scales = np.moveaxis(ones * layout.scales[layout.dims[scaled_mode]], -1, scaled_mode)
        means = np.zeros_like(ones) if fit.means is None else fit.means
        return cls(layout, centered_mode, scaled_mode, means, scales)

    def apply(self, X: Any, *, mask: Any = None, mode: int | str | None = None) -> Any:
        """Centre and scale new samples. The result has X's labels, and NaN where X is missing.

        If `scale_within` is the sample mode, each new sample is divided by its root mean square,
        rather than by a stored scale.

        Args:
            X: The new samples.
            mask: True where X was observed.
            mode: The sample mode. By default it is the centred mode, the one named "sample", the
                one whose size differs, or else mode 0.
        """
        tensor_input, values, sample_mode = self._validate_samples(X, mask, mode)
        layout = tensor_input.layout
        scales = self.scales
        if sample_mode == self.scale_within:
            scales = _compute_slice_scales(values, self.means, sample_mode)
        has_same_shape = scales.shape == self.scales.shape
        if has_same_shape and not np.allclose(scales, self.scales, rtol=1e-5, atol=0):
            self._ambiguous_scales[:] = [scales]

        recorded_scales = dict(layout.scales)
        if self.scale_within is not None:
            dim = layout.dims[self.scale_within]
            recorded_scales[dim] = recorded_scales.get(dim, 1) * scales.ravel()
        dtype = self._get_output_dtype(values)
        Z = wrap_with_labels(tensor_input.original, ((values - self.means) / scales).astype(dtype))
        return attach_provenance(Z, {**layout.reading, **self._describe_steps()}, recorded_scales)

    def invert(self, Z: Any, *, mode: int | str | None = None) -> Any:
        """Return Z·scales + means: preprocessed data, or a model of it, in the original units.

        Labelled samples carry the scales that were applied to them. Others get the stored scales.

        Args:
            Z: The preprocessed data.
            mode: The sample mode, as in `apply`.
        """
        tensor_input, values, _ = self._validate_samples(Z, mask=None, mode=mode)
        layout = tensor_input.layout
        scales, remaining_scales = self._extract_scales(layout)
        dtype = self._get_output_dtype(values)
        X = wrap_with_labels(tensor_input.original, (values * scales + self.means).astype(dtype))
        steps = self._describe_steps()
        reading = {key: text for key, text in layout.reading.items() if key not in steps}
        return attach_provenance(X, reading, remaining_scales)

    def unscale(self, fit: FitT) -> FitT:
        """Return a fit of scaled data in the original units. Any centring is not undone.

        The components keep their order. Scaling is a form of weighting, so this is the fit of the
        unscaled data under `entry_weights=1 / scales**2`, and its errors are weighted accordingly.
        """
        mode = self.scale_within
        if mode is None:
            return fit
        if fit.layout.reading.get(SCALING_KEY, "").endswith(UNSCALED_SUFFIX):
            raise InputError(
                "fit must be a fit of the scaled data, but its scaling has been undone already."
            )
        scales, remaining_scales = self._extract_scales(fit.layout)
        description = self._describe_steps()[SCALING_KEY] + UNSCALED_SUFFIX
        reading = {**fit.layout.reading, SCALING_KEY: description}
        slice_scales = scales.ravel()
        model = fit.model.scale_slices(mode, slice_scales)
        starts = tuple(
            replace(start, model=start.model.scale_slices(mode, slice_scales))
            for start in fit.starts
        )
        return replace(
            fit,
            model=model,
            specification=fit.specification.with_fitted_factors(model.factors),
            starts=starts,
            layout=replace(fit.layout, scales=remaining_scales, reading=reading),
            is_weighted=True,
        )

    def _extract_scales(self, layout: Layout) -> tuple[Array, dict[str, Array]]:
        """Identify the scales that this preprocessing applied to the data with this `layout`.

        Returns:
            Those scales, which broadcast to the data, and `layout.scales` with them divided out.

        Raises:
            InputError: If the data neither records them nor is identifiably the original slices.
        """
        recorded_scales = dict(layout.scales)
        mode = self.scale_within
        if mode is None:
            return self.scales, recorded_scales
        dim = layout.dims[mode]
        was_scaled_earlier = self.layout.dims[mode] in self.layout.scales
        if dim in recorded_scales and not was_scaled_earlier:
            other_modes = [other for other in range(self.scales.ndim) if other != mode]
            scales = np.expand_dims(recorded_scales.pop(dim), other_modes)
            return scales, recorded_scales

        mode_name = self.layout.format_mode_name(mode)
        original_coordinates = self.layout.coords.get(dim)
        coordinates = layout.coords.get(dim)
        has_same_size = layout.shape[mode] == self.scales.size
        if not has_same_size or not has_same_coordinates(original_coordinates, coordinates):
            raise InputError(
                f"These {layout.shape[mode]} slices of {mode_name} are not the {self.scales.size} "
                "that were scaled, and they carry no scales. Call preprocess on them, and invert "
                "with the Preprocessing that it returns."
            )
        is_unlabeled = original_coordinates is None or coordinates is None
        if self._ambiguous_scales and dim not in recorded_scales and is_unlabeled:
            raise InputError(
                f"Two different batches of {self.scales.size} samples have been scaled, and these "
                f"samples have no labels that identify their batch. Label {mode_name}, or call "
                "preprocess on each batch."
            )
        if dim in recorded_scales:
            recorded_scales[dim] = recorded_scales[dim] / self.scales.ravel()
        return self.scales, recorded_scales

    def _get_output_dtype(self, values: Array) -> np.dtype[Any]:
        """Return the dtype of `values`, promoted to complex if the means are complex."""
        is_complex = self.means.dtype.kind == "c"
        return np.result_type(values.dtype, np.complex64) if is_complex else values.dtype

    def _validate_samples(
        self, X: Any, mask: Any, mode: int | str | None
    ) -> tuple[TensorInput, Array, int]:
        """Align `X` with `layout`, which it must match in all modes but the sample mode.

        Returns:
            The converted input, its values with NaN in missing entries, and the sample mode, which
            is chosen as `apply` describes if `mode` is None.
        """
        sample_mode = self.center_across if mode is None else self.layout.resolve_mode(mode)
        if self.center_across is not None and sample_mode != self.center_across:
            raise InputError(
                f"New samples must run along {self.layout.format_mode_name(self.center_across)}, "
                f"across which the means were taken, but mode is {mode!r}."
            )
        if sample_mode is None and "sample" in self.layout.dims:
            sample_mode = self.layout.resolve_mode("sample")
        tensor_input = as_tensor_input(X, align_to=self.layout, sample_mode=sample_mode or 0)
        values = _fill_missing_with_nan(tensor_input, mask)
        if sample_mode is None:
            size_pairs = zip(tensor_input.layout.shape, self.layout.shape, strict=False)
            resized_modes = (n for n, (size, expected) in enumerate(size_pairs) if size != expected)
            sample_mode = next(resized_modes, 0)
        require_matching_layout(self.layout, tensor_input.layout, skip_mode=sample_mode)
        return tensor_input, values, sample_mode

    def _describe_steps(self) -> dict[str, str]:
        """Return the name of the centred and of the scaled mode, as items of `Layout.reading`."""
        modes = {CENTERING_KEY: self.center_across, SCALING_KEY: self.scale_within}
        return {
            key: self.layout.format_mode_name(mode)
            for key, mode in modes.items()
            if mode is not None
        }

    def build_summary(self) -> Summary:
        """Return the summary: the shape, the centred and scaled modes, and how X was read."""
        title = f"Preprocessing of a {format_shape(self.layout.shape)} tensor"
        return Summary(title, self._describe_steps() | dict(self.layout.reading))


def preprocess(
    X: Any,
    *,
    center_across: int | str | None = None,
    scale_within: int | str | None = None,
    mask: Any = None,
) -> tuple[Any, Preprocessing]:
    """Centre across one mode, and then scale within another.

    Unlike standardising each column of an unfolding, this keeps a CP model's rank. Missing values
    are left out of the means and scales, and stay missing. Where many are missing, the means are
    only estimates, and a centred tensor is only approximately of the same rank.

    Args:
        X: An array-like. It is never modified.
        center_across: Every fibre along this mode, usually that of the samples, gets a mean of 0.
        scale_within: Every slice of this mode gets a root mean square of 1.
        mask: True where X was observed.

    Returns:
        The preprocessed data, with X's labels, and the `Preprocessing` that repeats or inverts it.

    Example:
        >>> Z, steps = preprocess([[1, 10], [3, 50]], center_across=0, scale_within=1)
        >>> Z.tolist(), steps.apply([[2, 70]]).tolist()
        ([[-1.0, -1.0], [1.0, 1.0]], [[0.0, 2.0]])
    """
    tensor_input = as_tensor_input(X)
    values = _fill_missing_with_nan(tensor_input, mask)
    layout = tensor_input.layout
    centered_mode = None if center_across is None else layout.resolve_mode(center_across)
    scaled_mode = None if scale_within is None else layout.resolve_mode(scale_within)
    if centered_mode is None and scaled_mode is None:
        raise InputError("Give center_across, scale_within or both: both are None.")
    if centered_mode == scaled_mode:
        raise InputError(
            f"center_across and scale_within must be different modes, but both are mode "
            f"{centered_mode}: scaling within a mode undoes centring across it."
        )

    values = values.astype(np.result_type(values.dtype, np.float64), copy=False)
    means = np.zeros((1,) * values.ndim)
    if centered_mode is not None:
        means = _compute_observed_mean(values, (centered_mode,))
    scales = np.ones((1,) * values.ndim)
    if scaled_mode is not None:
        scales = _compute_slice_scales(values, means, scaled_mode)
    preprocessing = Preprocessing(layout, centered_mode, scaled_mode, means, scales)
    return preprocessing.apply(tensor_input, mask=mask), preprocessing


def _compute_slice_scales(values: Array, means: Array, mode: int) -> Array:
    """Return the root mean square of `values − means` in each slice along `mode`, ignoring NaN.

    The result has size 1 in every other mode. A slice that is constant or unobserved gets 1.
    """
    values = values.astype(np.result_type(values.dtype, np.float64), copy=False)
    other_modes = tuple(other for other in range(values.ndim) if other != mode)
    # Dividing by each slice's largest magnitude keeps the squares from overflowing.
    max_magnitudes = np.fmax.reduce(abs(values), other_modes, keepdims=True, initial=1e-300)
    relative_rms = np.sqrt(
        _compute_observed_mean(abs((values - means) / max_magnitudes) ** 2, other_modes)
    )
    return np.where(relative_rms > MIN_RELATIVE_RMS, relative_rms * max_magnitudes, 1.0)


def _fill_missing_with_nan(tensor_input: TensorInput, mask: Any) -> Array:
    """Return a floating-point copy of dense data, with NaN where it is masked or `mask` is False.

    Raises:
        InputError: If the data is not a dense NumPy array, or an observed value is infinite.
    """
    values = tensor_input.require_dense_values("Preprocessing")
    observed = compute_observed_mask(values, mask, tensor_input.layout)
    values = np.where(observed, np.asarray(values, get_result_dtype(values)), np.nan)
    if np.isinf(values).any():
        raise InputError("X contains infinite values. Replace them, by NaN if they are missing.")
    return values


def _compute_observed_mean(values: Array, modes: tuple[int, ...]) -> Array:
    """Return `np.nanmean(values, modes, keepdims=True)`, with no warning where all are NaN."""
    counts = (~np.isnan(values)).sum(modes, keepdims=True)
    sums = np.nansum(values, modes, keepdims=True)
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
