"""Solvers for the linear SVM, over a precomputed Gram matrix."""
