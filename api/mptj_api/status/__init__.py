"""A job's status. `public.py` has what users read, and `memory.py` what the operator remembers."""

from mptj_api.status.conditions import Condition
from mptj_api.status.job import JobStatus
from mptj_api.status.public import EndedRound, JobProgress, Phase

__all__ = ["Condition", "EndedRound", "JobProgress", "JobStatus", "Phase"]
