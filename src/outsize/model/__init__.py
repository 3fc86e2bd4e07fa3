"""A transformers model on the meta device, with our seams. The only user of transformers' internals."""
