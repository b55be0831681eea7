"""Readers of HDF5, NetCDF and Zarr, whose attributes follow the CF conventions."""
