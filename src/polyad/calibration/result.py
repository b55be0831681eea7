"""`Calibration`, the result of `calibrate`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from polyad.algebra import Array
from polyad.calibration.uncertainty import MAX_EXTRAPOLATION_RATIO
from polyad.fitting.cp_fit.result import CPFit
from polyad.fitting.tables import build_slice_table
from polyad.summary import Summary, SummaryMixin, format_count, format_numbers


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(SummaryMixin):
    """Predicted concentrations and their errors. Each array has the shape (I,) or (I, analytes).

    Attributes:
        known: The standards' concentrations, with NaN for the unknown samples.
        predicted: The concentrations that the model predicts, for the standards too.
        standard_errors: The standard errors of `predicted`, due to the noise, to lack of fit and
            to any excess scatter of the standards about their line. They are infinite where the
            data does not support a value.
        detection_limits: 3.3 times the standard error that an unknown sample would have without
            the analyte. NaN for the standards.
        analytes: The name of each analyte.
        components: The index of each analyte's component in `fit`.
        fit: The CP fit of all samples.
        mode: The mode of the samples.
        notes: The causes of any infinite standard errors.
    """

    known: Array
    predicted: Array
    standard_errors: Array
    detection_limits: Array
    analytes: tuple[str, ...]
    components: tuple[int, ...]
    fit: CPFit
    mode: int
    notes: tuple[str, ...] = ()

    def to_dataframe(self) -> pd.DataFrame:
        """Return a table with a row for each sample.

        The columns are `known`, `predicted`, `standard_error` and `detection_limit`. If the
        concentrations were a table, they are repeated under the name of each analyte.
        """
        names = "known", "predicted", "standard_error", "detection_limit"
        arrays = self.known, self.predicted, self.standard_errors, self.detection_limits
        by_analyte = np.stack([np.atleast_2d(array.T) for array in arrays], axis=1)
        tables = [
            build_slice_table(self.fit.layout, self.mode, dict(zip(names, columns, strict=True)))
            for columns in by_analyte
        ]
        return tables[0] if self.known.ndim == 1 else pd.concat(tables, axis=1, keys=self.analytes)

    def build_summary(self) -> Summary:
        """Return the summary: each analyte's component, detection limit and predictions."""
        fields = {"relative error": f"{self.fit.relative_error:.4g}"}
        notes = list(self.notes)
        arrays = self.known, self.predicted, self.standard_errors, self.detection_limits
        columns = (np.atleast_2d(array.T) for array in arrays)
        analyte_results = zip(self.analytes, self.components, *columns, strict=True)
        for name, component, known, predicted, errors, detection_limits in analyte_results:
            is_unknown = np.isnan(known)
            standards = format_count(int((~is_unknown).sum()), "standard")
            fields[name] = f"component {component}, from {standards}"
            if is_unknown.any():
                fields[name] += f"; detection limit up to {np.fmax.reduce(detection_limits):.2g}; "
                fields[name] += f"predicted {format_numbers(predicted[is_unknown])}"
            is_extrapolated = predicted > MAX_EXTRAPOLATION_RATIO * np.nanmax(known)
            is_extrapolated &= is_unknown & ~np.isinf(errors)
            if is_extrapolated.any():
                samples = format_count(int(is_extrapolated.sum()), "sample")
                notes.append(
                    f"In {samples}, {name} is far above every standard. The "
                    "standard errors there assume that the response stays linear."
                )
        title = f"Calibration of {format_count(len(self.known), 'sample')} at rank {self.fit.rank}"
        return Summary(title, self.fit.layout.get_summary_fields() | fields, notes)
