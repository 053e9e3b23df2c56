"""Asks in and replies out, by the batch. It knows no request, row or pack."""
