"""What other engines allocate for a job, and the flags that make it fit. Nothing in this package imports torch."""
