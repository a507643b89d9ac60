"""The whole file format, with its checks and migrations."""
