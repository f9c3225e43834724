"""The text and image tasks on a pretrained encoder, with its own head or with a new one."""
