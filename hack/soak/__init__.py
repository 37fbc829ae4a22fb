"""Mixed calls, faults, kills and outages on a mock node, checked against a model."""
