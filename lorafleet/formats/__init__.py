"""Reading adapter files."""
