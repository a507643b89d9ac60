"""All that needs Numba. An install that has its kernels compiled never imports any of it."""
