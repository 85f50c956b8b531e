"""Chunks and shards, to and from their stored bytes."""
