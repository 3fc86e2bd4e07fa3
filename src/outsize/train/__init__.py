"""Fine-tunes and pretrains inside the budget, streamed through one device or sharded over many."""
