"""Command + grant -> argv and environment. Pure; one file for each engine."""
