"""Importing an ONNX graph as a network. `views` explains the method, and `importer` runs it."""
