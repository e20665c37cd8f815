"""Vecs and Fields to tensors and back; Mats to blocks."""
