"""The built-in policies, which load through the same entry points as plugins."""
