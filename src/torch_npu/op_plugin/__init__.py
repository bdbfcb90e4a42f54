"""The part of upstream's operator plug-in that clients import by its path."""
