"""Works out from a job's log why it ran out of memory, and what to change.

`diagnosis.py` is the entry point, and runs these steps:

1. Find the failure: `lines`, `messages` and `excerpt`.
2. Learn about the job: `figures`, `frames`, `settings`, `names` and `local_log`, gathered in
   `failed_job`.
3. Collect evidence for each cause: `gpu`, `host`, `startup`, `local`, `unclear` and `factors`.
4. Rank the causes: `verdict`.
5. Suggest changes: `fixes` with `fitting`, and `commands`.

Nothing in this package imports torch.
"""
