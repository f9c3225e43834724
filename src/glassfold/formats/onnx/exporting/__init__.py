"""Exporting a network as an ONNX graph."""
