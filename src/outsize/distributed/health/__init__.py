"""Notices when a rank has died or is stuck, and ends the job with one message.

Each rank has a `Watchdog` thread, which sends heartbeats to the `HealthMonitor` on rank 0. The
monitor picks the one `Failure` that best explains what went wrong, the verdict, and sends it back
to every watchdog.
"""
