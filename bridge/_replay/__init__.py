"""The replay route: a program recorded once as a CUDA graph, then launched on the caller's stream and memory."""
