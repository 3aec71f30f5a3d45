"""What the operator and an agent tell each other: `down` to the agent, and `up` to the operator.

Within one protocol number, records only gain fields with defaults, and readers ignore what they
don't know. Any other change raises the number. EXTENDING.md has the rule.
"""

PROTOCOL_VERSION = 2
