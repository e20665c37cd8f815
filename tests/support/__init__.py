"""Helpers shared by both tiers of tests."""
