"""Imports pretrained models, from their safetensors and configuration, as ordinary networks."""
