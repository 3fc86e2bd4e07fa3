"""Fine-tuning and pretraining inside the budget: streamed through one device, or sharded over many."""
