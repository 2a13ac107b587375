"""llama.cpp's files: reading and writing models and adapters (docs/gguf.md)."""
