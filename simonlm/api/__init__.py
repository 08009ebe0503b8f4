"""HTTP: the dialects and their guards."""
