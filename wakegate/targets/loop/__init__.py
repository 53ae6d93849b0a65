"""The built-in agent: a model that calls actions and sub-agents until its work is done."""
