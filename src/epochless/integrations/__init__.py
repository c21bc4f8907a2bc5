"""For frameworks that would replace our loader with torch's. Each module imports its framework."""
