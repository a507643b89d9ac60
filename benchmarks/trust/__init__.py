"""ONNX agreement and conformal coverage on a suite."""
