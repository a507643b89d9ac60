"""The losses: their derivatives, links and metrics."""
