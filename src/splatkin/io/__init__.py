"""Safe reading, atomic writing, model files and the stage cache."""
