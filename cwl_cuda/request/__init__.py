"""What a step asks for: dialects, constraints and instance types."""
