"""Small helpers that know nothing about models: sizes, text files, progress and host limits."""
