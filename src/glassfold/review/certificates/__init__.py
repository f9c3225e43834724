"""Certificates: the evidence for an answer, in a file that an independent checker reads."""
