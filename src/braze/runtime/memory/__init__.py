"""The pool of a device's memory, and the exchange of memory with other libraries."""
