"""Dense and block-sparse tiled tensor algebra."""
