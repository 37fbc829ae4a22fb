"""The API server: claims come in and slices go out."""
