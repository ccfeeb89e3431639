"""What all primitives share, from the descriptor to the launches of a call."""
