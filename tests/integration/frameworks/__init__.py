"""Real agent frameworks, the environment that they run in and the model that they talk to."""
