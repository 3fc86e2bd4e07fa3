"""From a folder or a hub id to where each tensor's bytes are. Nothing here reads a weight until asked."""
