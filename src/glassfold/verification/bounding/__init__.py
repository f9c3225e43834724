"""Bounding methods on the flat graph: IBP, forward mode, CROWN, α-CROWN and β-CROWN."""
