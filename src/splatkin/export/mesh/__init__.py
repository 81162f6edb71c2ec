"""Surface extraction and texture baking for the mesh export."""
