"""From text to tokens to text: the engine, sampling and stopping."""
