"""Matrix and vector files, and checkpoints."""
