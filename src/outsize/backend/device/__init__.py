"""RAM and GPUs behind one thin interface: allocate, copy and wait."""
