"""The Ray Serve graph. This is the only package that imports Ray."""
