"""Plans training, either streamed through one device or sharded over several."""
