"""A roster's live settings, which take the place of the assignment's."""

from mptj_api.protocol import Assignment, LiveSettings


def with_settings(assignment: Assignment, settings: LiveSettings) -> Assignment:
    """What a process is started with. Later changes reach it through its channel."""
    spec = assignment.any_spec()
    if settings == LiveSettings.of(spec):
        return assignment
    return assignment.but(spec=Assignment.spec_for_workers(settings.applied_to(spec)))
