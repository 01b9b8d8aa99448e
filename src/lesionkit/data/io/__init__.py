"""Decoders for images, DICOM files, masks and tables."""
