"""Terms as pictures."""
