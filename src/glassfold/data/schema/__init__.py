"""From cells to numbers: what training learns of its data, and the model file keeps."""
