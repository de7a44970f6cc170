"""Steps run on this host."""
