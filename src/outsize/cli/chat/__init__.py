"""The chat that `outsize run` holds at a terminal.

session.py runs it, editor.py and history.py take the user's messages, markdown_view.py draws the
answers, and transcript.py saves and loads them.
"""
