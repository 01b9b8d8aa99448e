"""Duplicate detection, grouping and dataset splits."""
