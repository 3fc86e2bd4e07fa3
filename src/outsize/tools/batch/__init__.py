"""Answers a file of prompts into a file of results, which a later run can continue.

records.py parses the input, rows.py reads what each record asks for, job.py runs the rows through
a model, results.py keeps the output, and export.py turns it into a table.
"""
