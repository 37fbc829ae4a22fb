class CdiError(Exception):
    """A spec would be invalid, or something that it needs is not on the host."""
