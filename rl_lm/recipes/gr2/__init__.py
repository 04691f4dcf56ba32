"""GR2, the Generative Reasoning Re-ranker (arXiv 2602.07774). See docs/gr2.md.

`catalog`, `rq_vae` and `semantic_ids` know nothing of reranking, so any recommender can use them.
"""
