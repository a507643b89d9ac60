"""The JAX backend: its speed on an accelerator, its parity with Numba, and the TPU compiler."""
