"""Times DRA plugins over gRPC, against a real API server."""
