"""The start of a job: open the model, look at the machine, plan, and start the engine."""
