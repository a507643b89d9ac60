"""Choosing features by quick trial fits."""
