"""What lets clients run without the packages and programs that exist only beside the chip."""
