"""Reads and writes networks: model files, pickles, ONNX, VNN-LIB and other libraries' models."""
