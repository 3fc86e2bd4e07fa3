"""Turns prompts into token ids and token ids into text, in bounded memory."""
