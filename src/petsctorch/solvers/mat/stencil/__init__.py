"""The stencil matrix."""
