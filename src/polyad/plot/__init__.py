"""Matplotlib plots of results. Each draws on the given axes or on new ones, and returns them."""

from polyad.plot.component_panels import component_rows
from polyad.plot.evidence import (
    error_against_rank,
    mode_spectra,
    replication_against_rank,
    residual_against_leverage,
)
from polyad.plot.experiments import convergence, index_against_snr
from polyad.plot.factors import centroids, components, factor
from polyad.plot.parafac2 import shifting_components

__all__ = [
    "centroids",
    "component_rows",
    "components",
    "convergence",
    "error_against_rank",
    "factor",
    "index_against_snr",
    "mode_spectra",
    "replication_against_rank",
    "residual_against_leverage",
    "shifting_components",
]
