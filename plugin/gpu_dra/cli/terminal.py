"""Others' text on the terminal."""


def printable(text: str) -> str:
    """So that it can neither start a new line nor move the cursor."""
    return text if text.isprintable() else ascii(text)[1:-1]
