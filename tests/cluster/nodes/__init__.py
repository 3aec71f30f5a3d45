"""The local cluster's nodes, and the network between them."""
