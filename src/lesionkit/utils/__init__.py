"""General-purpose modules that every other package may import."""
