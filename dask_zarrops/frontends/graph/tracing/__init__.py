"""Following a layer back to a view: the tracer, and the rule that it applies to each kind of layer."""
