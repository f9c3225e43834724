"""The report: one self-contained HTML page about a model, for a reviewer who does not program."""
