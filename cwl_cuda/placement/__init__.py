"""Request + machine + free set -> placement or refusal. Pure."""
