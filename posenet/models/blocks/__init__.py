"""Building blocks: YOLO's in one module, and one module for each block that the papers add."""
