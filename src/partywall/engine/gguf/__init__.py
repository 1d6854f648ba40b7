"""GGUF files, llama.cpp's format, read as if they were the checkpoints that they were made from."""
