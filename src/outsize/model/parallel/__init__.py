"""Cuts a model down to one rank's shard, by tensor or by pipeline parallelism."""
