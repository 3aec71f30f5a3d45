"""How gradients change the weights. `base` has the interface, and each optimizer a module."""
