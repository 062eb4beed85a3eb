"""Names and text from users' files, made fit to print."""


def harmless(text: str) -> str:
    """Control characters are spelt out, so that they can't steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
