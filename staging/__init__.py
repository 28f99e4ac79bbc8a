"""Moving data between the host and a GPU. It knows only pointers, sizes, streams and the hooks it is handed.

Private: nothing here is public interface.
"""
