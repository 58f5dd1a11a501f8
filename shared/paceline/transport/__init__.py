"""Calls to shards, over Redis streams, TCP or shared memory."""
