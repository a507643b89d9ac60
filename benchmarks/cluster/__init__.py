"""Training on a Dask cluster, beside the Dask estimators of XGBoost and LightGBM."""
