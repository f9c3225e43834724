"""Bound propagation: IBP forward, and CROWN and α-CROWN backward."""
