"""Training on Dask workers, and reading Dask collections."""
