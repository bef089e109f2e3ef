"""Knowing a credential, and masking it."""
