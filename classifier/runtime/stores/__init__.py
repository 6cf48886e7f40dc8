"""Implements `Files` for a disk, for `gs://`, and for `s3://` and the other schemes of fsspec."""
