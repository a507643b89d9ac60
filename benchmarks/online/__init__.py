"""Learning from a stream with `partial_fit`, and shrinking a model with `compress`."""
