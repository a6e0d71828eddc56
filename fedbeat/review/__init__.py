"""Auditing labels, and the page on which a person checks them."""
