"""Training and prediction on the devices that JAX sees."""
