"""Tools that work on traced programs. Nothing here knows about statistics."""
