"""The speed of SHAP values beside the peers, and their soundness on default models."""
