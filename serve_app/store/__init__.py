"""Bytes by key, with a time limit and a size cap, for stored responses."""
