"""The rules of training batches and evals, as pure functions of plain data."""
