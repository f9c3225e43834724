"""From an ONNX graph to a term."""
