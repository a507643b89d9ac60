"""SHAP values of the user's columns."""
