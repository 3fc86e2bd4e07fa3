"""From prompts to tokens to text: the start of a job, the engine and the sampler."""
