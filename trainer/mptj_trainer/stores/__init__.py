"""Reading and writing files: disks, buckets, tensor files and the Hub."""
