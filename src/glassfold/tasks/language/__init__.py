"""The task of a language model, which continues a prompt."""
