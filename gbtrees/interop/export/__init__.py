"""Writers of a whole model for other runtimes. Each implements `gbtrees.features.expressions`."""
