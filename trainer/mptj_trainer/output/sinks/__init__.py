"""Where logged steps are kept. Each sink rewinds to the step that a round resumes from."""
