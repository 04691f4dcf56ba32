"""Test collections, and searching a corpus. See docs/retrieval.md."""

from rl_lm.retrieval.corpus import Document, read_corpus
from rl_lm.retrieval.retrievers import BM25, Dense, Hit, Retriever, make_retriever

__all__ = ["BM25", "Dense", "Document", "Hit", "Retriever", "make_retriever", "read_corpus"]
