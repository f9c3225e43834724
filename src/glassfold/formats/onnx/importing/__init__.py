"""Imports an ONNX graph as a network.

The method is described in the module `views`, and the entry point is in `importer`.
"""
