"""Splits a converter's ONNX file into what it does to each column, and the model after that."""
