"""Implements `Files` for paths with a scheme, such as `gs://` and `s3://`."""
