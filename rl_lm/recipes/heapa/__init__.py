"""HeaPA: a prompt source that samples a pool at its boundary, and grows it with the policy's help.

Wang et al., arXiv 2601.22448. Start at `source.py`. docs/heapa.md says where we depart from it.
"""
