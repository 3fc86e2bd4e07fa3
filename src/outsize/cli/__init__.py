"""The `outsize` command. Each verb has a module, imported only when it runs."""
