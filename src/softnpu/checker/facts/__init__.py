"""What is known about the chips' operators. README.md, beside the tables, describes them."""
