"""Second-order methods, each a direction plus a step control."""
