"""CPU and CUDA behind one thin interface: allocate, copy, wait."""
