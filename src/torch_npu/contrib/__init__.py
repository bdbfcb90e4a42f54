"""Optional parts, each of which is imported by name."""
