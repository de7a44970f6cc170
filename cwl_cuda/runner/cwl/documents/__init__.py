"""Loading CWL documents: fix-ups of their text, their GPU declarations, and their tools."""
