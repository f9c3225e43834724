"""Pretrained models, read from their safetensors and their configuration into ordinary terms."""
