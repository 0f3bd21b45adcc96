"""Reading images between their cells, and choosing among boxes."""
