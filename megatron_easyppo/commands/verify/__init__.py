"""`verify`: proof on tiny models that a machine or a cluster can run a job."""
