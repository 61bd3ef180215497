"""Latent Dirichlet allocation by collapsed variational Bayes.

In shapes, D counts documents, V words and K topics. A *pair* is a (document, word) entry with a nonzero count. alpha
[K] is the Dirichlet prior on a document's topic proportions theta, and beta [V] is the prior on a topic's words.
"""
