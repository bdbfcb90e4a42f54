"""Stand-ins for packages and programs that exist only beside the chip. They are opt-in."""
