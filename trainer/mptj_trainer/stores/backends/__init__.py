"""The operations that differ between disks and buckets, beneath `Folder`."""
