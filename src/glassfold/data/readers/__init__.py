"""From bytes to cells, lines and pixels."""
