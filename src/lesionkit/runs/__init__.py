"""The run directory and its file formats. Never imports torch."""
