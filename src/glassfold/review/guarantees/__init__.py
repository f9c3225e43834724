"""What a reviewer asks of all inputs, and a customer of one, answered with proofs."""
