"""OPQE (arXiv 2510.17139): the policy helps a frozen retriever, by a passage or a new query."""
