"""Decoding, dataset readers, duplicate detection, splits and the image cache. Never imports torch."""
