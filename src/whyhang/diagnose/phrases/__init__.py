"""Phrases and edits that several causes share."""
