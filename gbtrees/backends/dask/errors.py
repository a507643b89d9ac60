"""How a cluster fails."""


class LostError(RuntimeError):
    """A process has gone, and with it whatever it kept. Another attempt may succeed."""


class ClusterError(RuntimeError):
    """The cluster, or the data on it, has failed for good."""
