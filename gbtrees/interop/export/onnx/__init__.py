"""A model as an ONNX graph: inputs -> columns -> features -> trees -> outputs."""
