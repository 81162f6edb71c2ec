"""Alpha matting."""
