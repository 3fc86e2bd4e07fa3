"""The conversation layer, which `run`, `batch`, `serve`, `train` and the Python API all use.

`chat_prompt` is the entry point. It reads a request in any client's form (`messages`, `tools`),
fits it to what the model's template can show (`template_adapter`), and renders its prompt. It hands
back what each answer needs: a `grammar` that constrains sampling, and an `output_parser` that
splits the generated text into `deltas`. Both follow the `formats` that `format_learner` finds in
the sample conversations of `template_probe`.
"""
