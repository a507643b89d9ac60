"""Where the rows and the leaf table are kept: this process, JAX's devices or a Dask cluster."""
