"""Reads llama.cpp's GGUF files in place, as transformers' models, and describes how to write them.

`families/` describes each family of models as data: its `settings` pair keys with the fields of a
config, and its `tensor_rules` pair tensors with parameters. Both work in either direction.
docs/architecture.md has the steps for adding a family.

`file_selection` picks the files, `header` parses each into `metadata` and tensors, `config` and
`tensors` translate those for transformers, `tokenizer` builds the tokenizer, and `source` ties
them together.
"""
