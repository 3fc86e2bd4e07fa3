"""Plans training, streamed through one device or sharded over several."""
