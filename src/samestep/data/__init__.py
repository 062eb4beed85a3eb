"""Which samples make up each batch, and how a lane gets its part."""
