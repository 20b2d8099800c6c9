"""Compile what a request demands of its reply into a grammar. Start at grammar.py."""
