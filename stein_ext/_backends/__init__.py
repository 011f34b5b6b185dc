"""The engines behind the ops: the compiled kernels, and their twin in torch. `planning` chooses among them."""
