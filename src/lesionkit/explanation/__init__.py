"""Grad-CAM, feature maps, involution kernels and routing maps, and their overlays on the original image."""
