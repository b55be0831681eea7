"""The `Tensor` implementation for chunked arrays: Dask, Zarr and h5py."""
