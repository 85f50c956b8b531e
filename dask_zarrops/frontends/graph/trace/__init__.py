"""Following a layer back to the stored arrays and the expressions that it is made of."""
