"""Tables that are larger than memory: read in batches, and kept in a temporary file."""
