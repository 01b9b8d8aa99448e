"""Input size limits. A larger input is rejected before it is read."""

MAX_PIXELS = 80_000_000  # of one image or mask; the largest in ISIC 2017 has 30 million
MAX_TABLE_BYTES = 256 * 2**20
MAX_TABLE_ROWS = 2_000_000
MAX_CLASSES = 1_000
