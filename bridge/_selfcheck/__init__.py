"""What `python -m jaxbridge` finds out, checks and prints."""
