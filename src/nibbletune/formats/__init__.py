"""Files: the only code that knows other tools' keys, and our own format versions."""
