"""The ways to run training: streamed through one device, sharded with FSDP2, or replicated."""
