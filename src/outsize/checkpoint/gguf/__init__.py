"""Reads llama.cpp's GGUF files in place, as transformers' models.

To support a new family of models, edit `families.py` alone:

1. Write a function that returns the fields of config.json that are the family's own.
2. Add a `GgufFamily` to `FAMILIES`, under the file's `general.architecture`, with that function
   and the transformers name of each tensor that Llama lacks.

Then add a tiny model to `MODELS` in tests/support/ggufs.py, which the tests compare with
transformers. If the family's tokenizer has a new `tokenizer.ggml.pre`, add it to
`pretokenizers.py`. A new block format goes in `checkpoint/ggml_blocks.py`.

`file_selection` picks the files, `header` parses each into `metadata` and tensors, `config` and
`tensors` translate those for transformers, `tokenizer` builds the tokenizer, and `source` ties
them together.
"""
