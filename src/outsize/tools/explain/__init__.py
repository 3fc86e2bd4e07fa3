"""Why a job ran out of memory, worked out from its log."""
