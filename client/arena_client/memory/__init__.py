"""Storages and scopes, and how arrays are copied into them and viewed from them."""
