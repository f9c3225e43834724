"""Encodes cells as numbers, by what training learns of its data and the model file keeps."""
