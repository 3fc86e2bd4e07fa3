"""Tool calls, reasoning and structured output for chat requests.

`chat_prompt` is the entry point. It checks a request (`messages`, `tools`), renders its prompt, and
hands back what each answer needs: a `grammar` that constrains sampling, and an `output_parser` that
splits the generated text into `deltas`.
"""
