"""Proofs over a whole domain of input variables, such as a table's columns: of output ranges,
monotonicity, ignored variables and nearest counterfactuals. They need no JAX."""
