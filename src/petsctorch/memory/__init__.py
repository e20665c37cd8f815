"""Probes, the ledger of owners, and reports."""
