"""The model without a server: `LLM`, and the files of `easel batch`."""
