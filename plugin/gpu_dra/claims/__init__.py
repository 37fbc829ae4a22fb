"""What a claim needs, what it holds, and how that is applied and undone."""
