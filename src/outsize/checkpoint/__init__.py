"""Finds where each tensor's bytes are, given a folder or a hub id, and reads them when asked.

Start at `resolve.open_source`, which returns a `CheckpointSource`. Its `index` maps each tensor's
name to a `StoredTensor`, from the files' headers alone. `slabs` cuts those into pieces of a bounded
size, and `weight_files` reads them.

The subpackages read GGUF (`gguf`), quantized safetensors (`quant_formats`) and OPT's original
checkpoints (`metaseq`), and carry out --quantize (`quantizer`).
"""
