"""Fluorescence excitation–emission matrices (EEMs): reading, correction, plotting and export.

Data is an `xarray.DataArray` with the dimensions `sample`, `emission` and `excitation`, in nm.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
