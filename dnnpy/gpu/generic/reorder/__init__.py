"""Changes of layout and type."""
