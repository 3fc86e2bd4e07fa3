"""llama.cpp's GGUF files, seen in place as transformers' models."""
