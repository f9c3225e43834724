"""From a term to an ONNX graph."""
