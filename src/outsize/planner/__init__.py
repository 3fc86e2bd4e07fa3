"""Shapes + job + hardware + budget -> Plan. Pure: no I/O, no tensors, no globals."""
