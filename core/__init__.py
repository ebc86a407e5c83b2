"""Everything below the node schemas."""
