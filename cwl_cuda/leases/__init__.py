"""Who holds what, across processes, and who goes next."""
