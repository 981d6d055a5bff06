"""Search models: a collection's queries against its corpus, and an encoder for other libraries."""
