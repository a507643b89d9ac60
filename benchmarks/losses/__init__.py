"""Each loss beside LightGBM's and XGBoost's, like for like."""
