"""The other direction: a function of another array library as an operation of JAX's."""
