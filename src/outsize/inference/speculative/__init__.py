"""Speculative decoding: draft tokens are proposed cheaply, and verified in one forward step.

`ngrams` and `draft_proposer` add draft tokens to a `draft_tree`. `speculator` decides how long to
draft, and which of the tokens are worth verifying.
"""
