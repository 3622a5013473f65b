"""The collapse guard: what it reads from the metrics, when it raises an alarm, and what it then keeps."""
