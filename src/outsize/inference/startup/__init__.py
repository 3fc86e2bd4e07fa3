"""The start of a job, in four steps. Each returns a value that the later ones do not change.

    bundle = open_model(name, options, reporter)         # bundle.py: config, tokenizer, tensors
    environment = detect(options, bundle, reporter)      # environment.py: devices and speeds
    plan = make_plan(setup, workload, ranks)             # planning.py: where every byte goes
    engine = start_engine(setup, plan, ranks)            # start.py: allocate and load

`prepare` in setup.py takes the first two steps and traces the model, for training too.
"""
