"""Images, video and sound in prompts. See docs/media.md.

A frozen encoder turns each into vectors. In a prompt each vector is a `MediaToken`, an id that
follows from the file's content, so sharing prefixes, packing and resuming need know nothing more.
"""
