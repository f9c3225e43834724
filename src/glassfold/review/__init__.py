"""What a reviewer asks of a model's rows, in the user's terms: scores, reasons and proofs."""
