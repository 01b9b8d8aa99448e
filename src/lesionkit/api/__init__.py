"""The public Python calls, one module each."""
