"""The verifier: it proves a claim about a network over a region, or finds a counterexample."""
