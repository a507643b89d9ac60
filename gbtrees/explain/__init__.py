"""Explanations of a `Model`: SHAP values, plots, tables and the report."""
