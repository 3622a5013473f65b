"""The processes in which rewards and tools run, so that one that hangs or crashes can be ended and counted."""
