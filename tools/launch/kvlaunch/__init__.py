"""Starts the scheduler, servers and workers of a kvstore job, and watches over them."""
